"""Telling the user's own code from this package and the libraries that it stands on."""

import sysconfig
import traceback
from pathlib import Path

from torch import nn

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(__file__).parents[2] / package) for package in ("fewshot", "datamodules")),
)
_TRACEABLE = ("fewshot.", "torch.nn.", "lightning.", "builtins.")


def is_stock(module: nn.Module, packages: tuple[str, ...] = ("fewshot.", "torch.nn.")) -> bool:
    """Whether a module runs only these packages' code: no class, hook or function of the user's."""

    def stock(value: object) -> bool:
        home = value.__module__ if hasattr(value, "__code__") else type(value).__module__
        return not (callable(value) or hasattr(value, "metrics")) or f"{home}.".startswith((*packages, "builtins."))

    return not any(map(has_hooks, module.modules())) and all(
        stock(part) for layer in module.modules() for part in (layer, *vars(layer).values())
    )


def overrides(owner: object, *methods: str) -> bool:
    """Whether any of these methods of an object is the user's own."""
    return any(not getattr(getattr(owner, name), "__module__", "").startswith("fewshot.") for name in methods)


def untraceable_parts(module: nn.Module) -> list[str]:
    """The names of the user's classes, functions and hooks in a module that are not declared safe to trace.

    A class declares it by `traceable = True` in its own body, which no subclass inherits.
    """

    def names(value: object) -> list[str]:
        if hasattr(value, "__code__"):
            return [] if f"{value.__module__}.".startswith(_TRACEABLE) else [value.__name__]  # type: ignore[attr-defined]
        if not (callable(value) or hasattr(value, "metrics")):
            return []
        foreign = (cls for cls in type(value).__mro__ if not f"{cls.__module__}.".startswith(_TRACEABLE))
        return [cls.__name__ for cls in foreign if not vars(cls).get("traceable", not _defines_code(cls))]

    found = [name for layer in module.modules() for part in (layer, *vars(layer).values()) for name in names(part)]
    return list(dict.fromkeys([*found, "a hook"] if any(map(has_hooks, module.modules())) else found))


def _defines_code(cls: type) -> bool:
    """Whether a class has any method of its own but its constructor."""
    own = (value for name, value in vars(cls).items() if name not in ("__init__", "__dict__", "__weakref__"))
    return any(callable(value) or hasattr(value, "__get__") for value in own)


def has_hooks(layer: nn.Module) -> bool:
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    own = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return bool(own or everywhere)


def raised_in_users_code(error: BaseException) -> bool:
    """Whether, below the frame that caught it, an error passed through a file that is no installed library's."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    return any(not file.startswith((*_LIBRARIES, "<frozen")) for file in files)
