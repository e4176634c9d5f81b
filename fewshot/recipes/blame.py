"""Telling the user's own code from this package and the libraries that it stands on."""

import sysconfig
import traceback
from pathlib import Path

from torch import nn

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(__file__).parents[2] / package) for package in ("fewshot", "datamodules")),
)


def is_stock(module: nn.Module, packages: tuple[str, ...] = ("fewshot.", "torch.nn.")) -> bool:
    """Whether a module runs only these packages' code: no class, hook or function of the user's."""

    def stock(value: object) -> bool:
        home = value.__module__ if hasattr(value, "__code__") else type(value).__module__
        return not (callable(value) or hasattr(value, "metrics")) or f"{home}.".startswith((*packages, "builtins."))

    return not any(map(has_hooks, module.modules())) and all(
        stock(part) for layer in module.modules() for part in (layer, *vars(layer).values())
    )


def has_hooks(layer: nn.Module) -> bool:
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    own = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return bool(own or everywhere)


def raised_in_users_code(error: BaseException) -> bool:
    """Whether, below the frame that caught it, an error passed through a file that is no installed library's."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    return any(not file.startswith((*_LIBRARIES, "<frozen")) for file in files)
