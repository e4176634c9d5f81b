"""Finding the layers and functions that a task differentiates twice, with the inputs that they were given."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only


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
        apply: Any = vars(torch.autograd.Function)["apply"]

        def noted_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            output = apply.__func__(cls, *args, **kwargs)
            self._note(cls, cls.__name__, lambda *a, **k: apply.__func__(cls, *a, **k), (args, kwargs), output)
            return output

        with ExitStack() as stack:
            for name, layer in self._learner.named_modules():
                if not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks, so its parent answers for it.
                    self._watch(stack, layer, f"the layer `{name}` ({type(layer).__name__})")
            stack.callback(setattr, torch.autograd.Function, "apply", apply)
            torch.autograd.Function.apply = classmethod(noted_apply)  # type: ignore[assignment,method-assign]
            with self:
                yield

    def _watch(self, stack: ExitStack, layer: nn.Module, name: str) -> None:
        given = []

        def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
            self._layers.append(name)
            given.append((args, kwargs))

        def leave(_: nn.Module, args: Any, output: Any) -> None:
            self._layers.pop()
            self._note(layer, name, layer, given.pop(), output)

        stack.enter_context(layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
        stack.enter_context(layer.register_forward_hook(leave, always_call=True))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is not torch.autograd.grad:
            self._note(func, getattr(func, "__name__", "a function"), func, (args, kwargs or {}), output)
        return output

    def _note(self, key: Any, name: str, function: Any, arguments: Any, output: Any) -> None:
        if self._noting or not torch.is_grad_enabled():
            return
        self._noting = True  # What follows calls torch functions too.
        try:
            if outputs := [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.grad_fn]:
                key = (key, *self._layers[-1:])
                if key not in self._calls or not self._calls[key].twice:
                    if not isinstance(function, nn.Module):
                        name = f"`{name}` in {self._layers[-1] if self._layers else 'the method or its loss'}"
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


def plain(arguments: Any) -> Any:
    """The arguments as float64 leaves, outside any `torch.func` transform that they were seen in."""

    def leaf(x: Tensor) -> Tensor:
        needs_gradient = x.requires_grad
        while torch._C._functorch.is_functorch_wrapped_tensor(x):
            x = torch._C._functorch.get_unwrapped(x)
        return x.detach().double().requires_grad_(needs_gradient) if x.is_floating_point() else x

    return tree_map_only(Tensor, leaf, arguments)
