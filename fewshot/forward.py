"""Running a network with given weights and a named source of normalisation statistics."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from fewshot.normalisation import (
    Measured,
    Normalisation,
    Replayed,
    Running,
    Statistics,
    norm_layers,
    normalising,
)
from fewshot.task import Weights, current_settings


def run_network(network: nn.Module, x: Tensor, statistics: Statistics, weights: Weights | None = None) -> Tensor:
    """`network(x)`, with `weights` in place of its own. Mixed precision begins and ends here."""
    reduced = current_settings().autocast
    with ExitStack() as stack:
        stack.enter_context(normalising(network, statistics))
        if reduced:
            stack.enter_context(torch.autocast(x.device.type, reduced, cache_enabled=False))
        output = functional_call(network, _slots(network, weights), (x,), tie_weights=False) if weights else network(x)
    return output.float() if reduced else output


def _slots(network: nn.Module, weights: Weights) -> Weights:
    """The weights under one name for each place that holds them.

    Left to tie weights itself, `functional_call` swaps a module with two names twice, and never restores it.
    """
    by_id = {id(own): weights[name] for name, own in network.named_parameters() if name in weights}
    return {
        name: by_id[id(own)]
        for prefix, module in network.named_modules()
        for name, own in module.named_parameters(prefix, recurse=False, remove_duplicate=False)
        if id(own) in by_id
    }


@contextmanager
def twice_differentiable(network: nn.Module) -> Iterator[None]:
    """Avoid the fused attention and cuDNN recurrent kernels, which have no second derivative."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in network.modules()):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield


class Conditioned:
    """A network fixed for one task: its weights, and the support set that may normalise its inputs.

    | normalisation  | the support set uses | queries use                    |
    |----------------|----------------------|--------------------------------|
    | `support`      | its own statistics   | the support set's              |
    | `running`      | the stored ones      | the stored ones                |
    | `transductive` | its own statistics   | those of the queries, together |
    """

    def __init__(
        self,
        network: nn.Module,
        support_x: Tensor,
        normalisation: Normalisation,
        weights: Weights | None = None,
    ) -> None:
        self.network, self.support_x, self.weights = network, support_x, weights
        self.normalisation = normalisation

    @cached_property
    def _support_pass(self) -> tuple[Tensor, Measured]:
        measured = Measured()
        statistics = Running() if self.normalisation == "running" else measured
        return run_network(self.network, self.support_x, statistics, self.weights), measured

    @property
    def support_output(self) -> Tensor:
        """The network's output on the support set, computed once."""
        return self._support_pass[0]

    def __call__(self, query_x: Tensor) -> Tensor:
        statistics: Statistics = Running()
        if self.normalisation == "transductive":
            statistics = Measured()
        elif self.normalisation == "support" and norm_layers(self.network):
            statistics = Replayed(self._support_pass[1])
        return run_network(self.network, query_x, statistics, self.weights)
