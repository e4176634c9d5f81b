"""Watching the calls of a user's `autograd.Function`, for which torch has no hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def with_passes(function: type, forward: Callable[..., Any], backward: Callable[..., Any]) -> Iterator[None]:
    """Give the class another `forward` and `backward` for a while."""
    own = dict(vars(function))
    passes = {"forward": forward, "backward": backward}
    for name, replacement in passes.items():
        setattr(function, name, staticmethod(replacement))
    try:
        yield
    finally:
        for name in passes:
            if name in own:
                setattr(function, name, own[name])
            else:
                delattr(function, name)
