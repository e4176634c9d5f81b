"""The one exception for problems that the user can fix, and the checks and the warning that are common."""

import warnings
from functools import cache


class InputError(ValueError):
    """A setting or a file is wrong. The message names the cause and the fix.

    Examples:
        >>> issubclass(fewshot.InputError, ValueError)
        True
    """


def require_at_least(minimum: float, **settings: float | None) -> None:
    """Refuse any of the named settings that is under `minimum`. `None` stands for "not set"."""
    for name, value in settings.items():
        if value is not None and not minimum <= value < float("inf"):
            raise InputError(f"{name} must be at least {minimum}, and finite, but is {value}.")


def require_one_of(choices: tuple[str, ...], **settings: str) -> None:
    """Refuse any of the named settings that is not among `choices`."""
    for name, value in settings.items():
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, but is {value!r}.")


def require_at_most(maximum: int, **settings: float | None) -> None:
    """Refuse any of the named settings that is over its stated limit."""
    for name, value in settings.items():
        if value is not None and not value <= maximum:
            raise InputError(f"{name} is limited to {maximum:,}, but is {value:,}.")


def option(name: str) -> str:
    """An option of tables, as each interface spells it."""
    return f"--{name} (--data.{name} in `fit`, and {name}= in Python)"


@cache
def warn_once(message: str) -> None:
    """For what may hold of every image. Python's own memory of warnings is wiped whenever a filter changes."""
    warnings.warn(message, stacklevel=2)
