"""Running a network with given weights and a named source of normalisation statistics."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from datamodules import InputError
from datamodules.sampling.nested import Nested, tensors
from fewshot.adaptation.double_backward import REPLACEMENTS
from fewshot.adaptation.normalisation import (
    Measured,
    Normalisation,
    Replayed,
    Running,
    Statistics,
    batch_norm,
    norm_layers,
    normalising,
)
from fewshot.adaptation.precision import exact_kernels
from fewshot.adaptation.task import Weights, current_settings
from fewshot.compat.activation_checkpoints import may_checkpoint, recomputing_within


def run_network(network: nn.Module, x: Nested, statistics: Statistics, weights: Weights | None = None) -> Tensor:
    """`network(x)`, with `weights` in place of its own. Mixed precision begins and ends here."""
    reduced, device = current_settings().autocast, tensors(x)[0].device
    with ExitStack() as stack, exact_kernels(device):
        stack.enter_context(within(network, statistics, weights))
        if reduced:
            stack.enter_context(torch.autocast(device.type, reduced, cache_enabled=False))
        output = _main_output(_call(network, x))
    return output.float() if reduced else output


def _call(network: nn.Module, x: Nested) -> Any:
    """A dict or a tuple is spread over `forward`'s parameters if it has one for each part, and else passed whole."""
    if isinstance(x, Tensor):
        return network(x)
    parameters = inspect.signature(network.forward).parameters.values()
    named = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    kinds = {p.kind for p in parameters}
    if isinstance(x, Mapping):
        takes_rest = inspect.Parameter.VAR_KEYWORD in kinds and (not named or named[0] in x)
        return network(**x) if takes_rest or x.keys() <= set(named) else network(x)
    return (
        network(*x) if len(x) <= len(named) or (not named and inspect.Parameter.VAR_POSITIONAL in kinds) else network(x)
    )


def _main_output(output: Any) -> Tensor:
    """A tuple's first item, or the `logits`, `pooler_output` or first entry of a mapping, such as Hugging Face's."""
    if isinstance(output, Mapping) and output:
        output = output[next(key for key in ("logits", "pooler_output", *output) if key in output)]
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise InputError(
            f"A network must return a tensor, or a tuple or dict that starts with one, not {output!r:.60}."
        )
    return output


@contextmanager
def within(network: nn.Module, statistics: Statistics, weights: Weights | None = None) -> Iterator[None]:
    """The surroundings of a forward pass: its weights, its statistics, and functions with a second derivative."""
    with ExitStack() as stack:
        stack.enter_context(normalising(network, statistics))
        if weights:
            own: Weights = dict(network.named_parameters())
            if weights.keys() - own.keys():
                own |= network.named_buffers()
            stack.enter_context(swapped(network, {id(own[name]): weight for name, weight in weights.items()}))
        if torch.is_grad_enabled():
            if may_checkpoint(network):
                stack.enter_context(recomputing_within(lambda: partial(_again, network, statistics.fork(), weights)))
            stack.enter_context(_Redirect(REPLACEMENTS | {F.batch_norm: batch_norm}))
            if weights is not None:  # The fused attention and cuDNN recurrent kernels have no second derivative.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                if any(isinstance(module, nn.RNNBase) for module in network.modules()):
                    stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        elif norm_layers(network):
            stack.enter_context(_Redirect({F.batch_norm: batch_norm}))
        yield


@contextmanager
def _again(network: nn.Module, statistics: Statistics, weights: Weights | None) -> Iterator[None]:
    with torch.enable_grad(), within(network, statistics.fork(), weights):
        yield


def slots(module: nn.Module) -> list[tuple[Any, str]]:
    """Each place that holds a weight or a buffer, as a dictionary and a key."""
    stores = [store for layer in module.modules() for store in (layer._parameters, layer._buffers)]
    return [(store, key) for store in stores for key, tensor in store.items() if tensor is not None]


@contextmanager
def swapped(module: nn.Module, replacements: Mapping[int, Tensor]) -> Iterator[None]:
    """Put other tensors in place of those with these ids, in every place that shares them.

    `functional_call` lasts for one call only, and does not restore a module that has two names.
    """
    places = [(store, key, store[key]) for store, key in slots(module) if id(store[key]) in replacements]
    try:
        for store, key, own in places:
            store[key] = replacements[id(own)]
        yield
    finally:
        for store, key, own in places:
            store[key] = own


class _Redirect(TorchFunctionMode):
    def __init__(self, functions: Mapping[Any, Callable[..., Any]]) -> None:
        self.functions = functions

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.functions.get(func, func)(*args, **(kwargs or {}))


class Conditioned:
    """A network fixed for one task: its weights, and the support set that may normalise its inputs.

    | normalisation  | the support set uses | queries use                    |
    |----------------|----------------------|--------------------------------|
    | `support`      | its own statistics   | the support set's              |
    | `running`      | the stored ones      | the stored ones                |
    | `transductive` | its own statistics   | those of the queries, together |

    The layers in `kept` always use their stored statistics.
    """

    def __init__(
        self,
        network: nn.Module,
        support_x: Nested,
        normalisation: Normalisation,
        weights: Weights | None = None,
        kept: Collection[Any] = (),
    ) -> None:
        self.network, self.support_x, self.weights = network, support_x, weights
        self.normalisation, self.kept = normalisation, kept

    @cached_property
    def _support_pass(self) -> tuple[Tensor, Measured]:
        measured = Measured(self.kept)
        statistics = Running() if self.normalisation == "running" else measured
        return run_network(self.network, self.support_x, statistics, self.weights), measured

    @property
    def support_output(self) -> Tensor:
        """The network's output on the support set, computed once."""
        return self._support_pass[0]

    def __call__(self, query_x: Nested) -> Tensor:
        if query_x is self.support_x:
            return self.support_output
        statistics: Statistics = Running()
        if self.normalisation == "transductive":
            statistics = Measured(self.kept)
        elif self.normalisation == "support" and not set(norm_layers(self.network)) <= set(self.kept):
            statistics = Replayed(self._support_pass[1])
        return run_network(self.network, query_x, statistics, self.weights)
