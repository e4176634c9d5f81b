"""Finding the layers and functions that a task differentiates twice, with the inputs that they were given."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fewshot.compat.functions import with_passes


@dataclass
class Call:
    """One call of a module, a torch function or an `autograd.Function`.

    Attributes:
        name: What to call it in a message.
        outermost: Whether no layer that is differentiated twice may contain it.
        twice: Whether a gradient that stays in the graph passed through it.
    """

    name: str
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    outermost: bool
    twice: bool = False


class Spy(TorchFunctionMode):
    """Notes the first call of each layer, and of each function within it."""

    def __init__(self, learner: nn.Module) -> None:
        self._learner = learner
        self._calls: dict[Any, Call] = {}
        self._layers: list[str] = []
        self._noting = False

    @property
    def twice_differentiated(self) -> list[Call]:
        """Inner calls come before the layers that made them."""
        return [call for call in self._calls.values() if call.twice]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, layer in self._learner.named_modules():
                if not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks, so its parent answers for it.
                    self._watch(stack, layer, f"the layer `{name}` ({type(layer).__name__})")
            for function, forward, backward in list(_custom_functions(torch.autograd.Function)):
                self._watch_function(stack, function, forward, backward)
            with self:
                yield

    def _watch(self, stack: ExitStack, layer: nn.Module, name: str) -> None:
        given = []

        def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
            self._layers.append(name)
            given.append((args, kwargs))

        def leave(_: nn.Module, args: Any, output: Any) -> None:
            self._layers.pop()
            self._note(name, layer, given.pop(), output)

        stack.enter_context(layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
        stack.enter_context(layer.register_forward_hook(leave, always_call=True))

    def _watch_function(self, stack: ExitStack, function: Any, forward: Any, backward: Any) -> None:
        """Its `apply` may have been bound long ago, but these two are looked up at each call."""

        def noted_forward(*args: Any) -> Any:
            inputs = tuple(x for x in args if not isinstance(x, FunctionCtx))
            key = function, self._named(function), *(getattr(x, "requires_grad", None) for x in inputs)
            self._calls.setdefault(key, Call(str(key[1]), function.apply, (inputs, {}), not self._layers))
            return forward(*args)

        def noted_backward(*args: Any) -> Any:
            for key, call in self._calls.items():
                call.twice |= key[0] is function and torch.is_grad_enabled()
            return backward(*args)

        stack.enter_context(with_passes(function, wraps(forward)(noted_forward), noted_backward))

    def _named(self, function: Any) -> str:
        return f"`{getattr(function, '__name__', function)}` in {(self._layers or ['the method or its loss'])[-1]}"

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is not torch.autograd.grad:
            self._note(self._named(func), func, (args, kwargs or {}), output)
        return output

    def _note(self, name: str, function: Any, arguments: Any, output: Any) -> None:
        if self._noting or not torch.is_grad_enabled():
            return
        self._noting = True  # What follows calls torch functions too.
        try:
            if outputs := [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.grad_fn]:
                key = (function, *self._layers[-1:])
                if key not in self._calls or not self._calls[key].twice:
                    self._add(key, Call(name, function, arguments, not self._layers), outputs)
        finally:
            self._noting = False

    def _add(self, key: Any, call: Call, outputs: list[Tensor]) -> None:
        def passed_through(gradient: Tensor) -> None:
            if torch.is_grad_enabled() and not self._calls[key].twice:
                call.twice, self._calls[key] = True, call

        self._calls.setdefault(key, call)
        for x in outputs:
            x.register_hook(passed_through)


def _custom_functions(base: type) -> Iterator[tuple[Any, Any, Any]]:
    """Each `autograd.Function` that is not torch's or this package's, with its `forward` and `backward`."""
    function: Any
    for function in base.__subclasses__():
        if function.__module__.partition(".")[0] not in ("torch", "fewshot"):
            yield function, function.forward, function.backward
        yield from _custom_functions(function)


def plain(arguments: Any, dtype: torch.dtype) -> Any:
    """The arguments as leaves of this precision, outside any `torch.func` transform that they were seen in."""

    def leaf(x: Tensor) -> Tensor:
        needs_gradient = x.requires_grad
        while torch._C._functorch.is_functorch_wrapped_tensor(x):
            x = torch._C._functorch.get_unwrapped(x)
        return x.detach().to(dtype).requires_grad_(needs_gradient) if x.is_floating_point() else x

    return tree_map_only(Tensor, leaf, arguments)
