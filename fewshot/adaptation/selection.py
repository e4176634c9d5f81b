"""Which of a module's tensors adapt, by patterns for their names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from datamodules import InputError
from fewshot.adaptation.normalisation import norm_layers
from fewshot.adaptation.task import Weights


def starting_weights(module: nn.Module, patterns: Sequence[str] | None, prefix: str = "") -> Weights:
    """The module's trainable weights, and those of its buffers that a pattern names in full."""
    weights: Weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    if patterns:
        weights |= {name: buffer for name, buffer in module.named_buffers() if prefix + name in patterns}
    return weights


def without_norms(weights: Weights, module: nn.Module) -> Weights:
    """The weights, less batch norm's scales and shifts."""
    fixed = {id(weight) for layer in norm_layers(module) for weight in layer.parameters()}
    return {name: weight for name, weight in weights.items() if id(weight) not in fixed}


def matching(weights: Weights, patterns: Sequence[str] | None, prefix: str = "", others: Sequence[str] = ()) -> Weights:
    """The weights that some pattern matches, or all if there are none. Each must match one, or one of `others`."""
    if patterns is None:
        return weights
    names, chosen = [*(prefix + name for name in weights), *others], set[str]()
    for pattern in patterns:
        if not (matches := {name for name in names if fnmatchcase(name, pattern)}):
            raise InputError(
                f"The pattern {pattern!r} in `adapted` matches no weight that can adapt. These can: "
                f"{', '.join(names if len(names) < 13 else [*names[:6], '…', *names[-6:]])}."
            )
        chosen |= matches
    return {name: weight for name, weight in weights.items() if prefix + name in chosen}
