"""BOIL: body only inner loop."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from datamodules import InputError
from fewshot.adaptation.backbone import head_name
from fewshot.adaptation.task import Weights
from fewshot.methods.maml import MAML


class BOIL(MAML):
    """MAML that adapts everything but the head, so a task must move its features to where the head expects them.

        θ′_body = θ_body − α·∇L_support(θ),    θ′_head = θ_head

    The outer loop trains both.

    Oh, Yoo, Kim and Yun, "BOIL: Towards Representation Change for Few-shot Learning", 2021.

    Examples:
        >>> learner = fewshot.BOIL(fewshot.MLP(1, 1))
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: A module with one output per way, or per regression target.
        head: A pattern for the names of the head's weights. By default, the network's own head.
    """

    def __init__(self, network: nn.Module, *, head: str | None = None, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        self.head = head = head or f"{head_name(network)}.*"
        if self.task_head.names or not any(fnmatchcase(name, head) for name, _ in network.named_parameters()):
            raise InputError(f"BOIL needs a head of fixed size. Name its weights with `head`, which is {head!r} now.")

    def adaptable_weights(self) -> Weights:
        return {name: w for name, w in super().adaptable_weights().items() if not fnmatchcase(name, self.head)}
