"""Which of a network's batch-norm layers keep the statistics that they came with."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fewshot.adaptation.normalisation import Normalisation, frozen_norms, pretrained_norms, stored_norms


@dataclass
class KeptStatistics:
    """The layers that use their stored statistics throughout, since those of a few examples can ruin a backbone.

    Attributes:
        wish: All layers, none, or `None` for those that are pretrained or frozen.
        layers: The ones that do.
    """

    wish: bool | None
    layers: list[Any] = field(default_factory=list)
    _held: list[dict[str, Tensor]] = field(default_factory=list)

    def settle(self, network: nn.Module, normalisation: Normalisation, pretrained: Collection[str] | None) -> None:
        """`pretrained` is what was found when the learner first trained, if it has."""
        pretrained = pretrained_norms(network) if pretrained is None else pretrained
        # Only `running` would update a frozen layer, and `transductive` is a wish for the queries' statistics.
        default = {"running": {*pretrained, *frozen_norms(network)}, "support": pretrained}.get(normalisation, ())
        norms = stored_norms(network).items()
        self.layers = [layer for name, layer in norms if (name in default if self.wish is None else self.wish)]

    def hold(self) -> None:
        self._held = [dict(layer._buffers) for layer in self.layers]

    def put_back(self) -> None:
        """Stochastic weight averaging discards every layer's statistics, in order to estimate them again."""
        for layer, buffers in zip(self.layers, self._held, strict=False):
            layer._buffers.update(buffers)
