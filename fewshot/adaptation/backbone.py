"""What a network may declare of itself. Any module works without it."""

from typing import Protocol

from torch import nn


class Backbone(Protocol):
    """The attributes that are read, each only if it is there.

    Examples:
        >>> class Mine(torch.nn.Linear):
        ...     features, pretrained = 8, False
        >>> learner = fewshot.ANIL(Mine(3, 8), outputs=5)

    Attributes:
        features: The size of the output below the head.
        head_name: The name of the last layer, which belongs to one set of classes or targets. By default, `head`.
        pretrained: Whether its weights and batch-norm statistics come from earlier training. By default, a layer's
            statistics count as pretrained if they have been estimated.
    """

    features: int
    head_name: str
    pretrained: bool


def declared_features(network: nn.Module) -> int | None:
    features = getattr(network, "features", None)
    return features if isinstance(features, int) else None  # In torchvision, it is a module.


def head_name(network: object) -> str:
    """The name of the head of a network, or of a class of networks."""
    return getattr(network, "head_name", "head")


def find_head(network: nn.Module) -> nn.Module | None:
    """The layer of that name or, where there is none, the last linear layer."""
    layers = dict(network.named_modules())
    linear = [layer for layer in layers.values() if isinstance(layer, nn.Linear)]
    return layers.get(head_name(network), linear[-1] if linear else None)


def declared_pretrained(network: nn.Module) -> bool | None:
    pretrained = getattr(network, "pretrained", None)
    return pretrained if isinstance(pretrained, bool) else None
