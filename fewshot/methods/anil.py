"""ANIL: almost no inner loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from datamodules import InputError
from datamodules.sampling.nested import Nested
from fewshot.adaptation.forward import Conditioned
from fewshot.adaptation.heads import HEAD, AdaptedNetwork
from fewshot.adaptation.task import Weights, check_support
from fewshot.learners.embedding import feature_size
from fewshot.methods.maml import MAML


class ANIL(MAML):
    """MAML that adapts only a linear head, so the features are computed once for all inner steps.

        w′ = w − α·∇_w L_support(w ∘ f_θ)
        (θ, w) ← (θ, w) − β·∇L_query(w′ ∘ f_θ)

    Raghu, Raghu, Bengio and Vinyals, "Rapid Learning or Feature Reuse?", 2020.

    Examples:
        >>> learner = fewshot.ANIL(fewshot.MLP(1), outputs=1, inner_steps=5)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: A module that maps inputs to features.
        outputs: The ways, or the regression targets. The command line takes them from the data.
        features: The size of the network's output, where the network does not state it.
    """

    needs_head = False
    adapted_prefix = "head."

    def __init__(
        self, network: nn.Module, *, outputs: int | None = None, features: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(network, **kwargs)
        if self.task_head.names:  # Each task brings its own.
            self.head: nn.Module = nn.Identity()
            return
        if not outputs:
            raise InputError("Set ANIL's `outputs` to the ways, or to the number of regression targets.")
        self.head = nn.Linear(feature_size(network, features), outputs)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def idle_options(self) -> dict[str, str]:
        idle = ("outputs", "features", "inner_lr") if self.task_head.names else ()
        return super().idle_options() | dict.fromkeys(idle, "the head takes any ways, at head_scale")

    @property
    def adapted_module(self) -> nn.Module:
        return self.head

    def adapt_steps(self, support_x: Nested, support_y: Tensor | None = None) -> Iterator[AdaptedNetwork]:
        check_support(support_x, support_y)
        embed = self.conditioned(support_x)
        for head in super().adapt_steps(embed.support_output.flatten(1), support_y):
            yield _HeadOnFeatures(embed, head)


@dataclass
class _HeadOnFeatures:
    embed: Conditioned
    head: AdaptedNetwork

    @property
    def weights(self) -> Weights:
        return {name if name == HEAD else f"head.{name}": weight for name, weight in (self.head.weights or {}).items()}

    @property
    def support_output(self) -> Tensor:
        return self.head.support_output

    def __call__(self, query_x: Nested) -> Tensor:
        return self.head(self.embed(query_x).flatten(1))
