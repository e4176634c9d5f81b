"""Lightning's hooks are empty in a plain LightningModule, so its users override them without calling `super`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

Hook = TypeVar("Hook", bound=Callable[..., Any])


def essential(hook: Hook) -> Hook:
    """Mark a hook that must run whatever a subclass puts in its place."""

    @wraps(hook)
    def counted(self: Any, *args: Any, **kwargs: Any) -> Any:
        vars(self).setdefault("_hooks_run", set()).add(counted.__name__)
        return hook(self, *args, **kwargs)

    counted.essential = True  # type: ignore[attr-defined]
    return counted  # type: ignore[return-value]


def keep_essential_hooks(cls: type, base: type) -> None:
    """Follow each override with the base's hook, unless the override has called it."""
    for name, hook in vars(base).items():
        if hasattr(hook, "essential") and not hasattr(override := getattr(cls, name), "essential"):
            setattr(cls, name, _followed_by(override, hook))


def _followed_by(override: Any, hook: Any) -> Any:
    @wraps(override)
    def both(self: Any, *args: Any, **kwargs: Any) -> Any:
        (run := vars(self).setdefault("_hooks_run", set())).discard(hook.__name__)
        result = override(self, *args, **kwargs)
        if hook.__name__ not in run:
            hook(self, *args, **kwargs)
        return result

    both.essential = True  # type: ignore[attr-defined]
    return both
