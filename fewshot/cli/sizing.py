"""Filling in the sizes that a model leaves to its data."""

from datamodules.base import Dimensions
from fewshot.recipes import Recipe, resolve


def fill_sizes(model: Recipe, dimensions: Dimensions) -> None:
    """Set each null `input_shape`, `outputs` and `classes` of a learner and its network, in place."""
    sizes = dimensions._asdict() | {"input_shape": list(dimensions.input_shape)}
    arguments = model.get("init_args", {})
    _fill(arguments, sizes)
    if network := arguments.get("network"):
        if not getattr(resolve(model["class_path"], None), "needs_head", False):
            del sizes["outputs"]
        _fill(network.get("init_args", {}), sizes)


def _fill(arguments: dict[str, object], sizes: dict[str, object]) -> None:
    arguments |= {name: size for name, size in sizes.items() if arguments.get(name, 0) is None}
