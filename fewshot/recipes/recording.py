"""Describing an object by its class and its constructor's arguments."""

import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from torch import nn

Recipe = dict[str, Any]
LIVE = {"class_path": None}
OWN_PACKAGES = ("fewshot", "datamodules")


class Recorded:
    """Remembers its constructor's arguments, defaults included, so that subclasses need not."""

    init_args: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        names = [name for name, p in _parameters(cls).items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        given = dict(zip(names, args, strict=False)) | kwargs
        self.__dict__["init_args"] = {name: describe(value) for name, value in given.items()}
        for name, parameter in _own_parameters(cls).items():
            if parameter.default is not parameter.empty:
                self.init_args.setdefault(name, describe(parameter.default))
        return self


def _parameters(cls: type) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(cls.__init__).parameters.items())[1:])  # type: ignore[misc]


def _own_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Inherited parameters too, for this package's classes, which pass `**kwargs` on untouched."""
    return constructor_parameters(cls) if cls.__module__.split(".")[0] in OWN_PACKAGES else _parameters(cls)


def constructor_parameters(cls: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The named parameters of a constructor, following `**kwargs` up the base classes."""
    if not isinstance(cls, type):
        return dict(inspect.signature(cls).parameters)
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" in vars(base):
            own = _parameters(base)
            found = {n: p for n, p in own.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} | found
            if not any(p.kind is p.VAR_KEYWORD for p in own.values()):
                break
    return found


def class_path(cls: Any) -> str:
    """The shortest import path: `fewshot.MAML` stays valid when files move."""
    package, name = cls.__module__.split(".")[0], cls.__name__
    if package in OWN_PACKAGES and getattr(importlib.import_module(package), name, None) is cls:
        return f"{package}.{name}"
    return f"{cls.__module__}.{cls.__qualname__}"


def describe(value: Any) -> Any:
    """`value` as primitives. An object that cannot be built again from its arguments becomes `LIVE`."""
    if isinstance(value, Recorded):
        return {"class_path": class_path(type(value)), "init_args": value.init_args}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, type) and "<locals>" not in value.__qualname__:
        return class_path(value)
    if type(value) is nn.Identity:
        return {"class_path": "torch.nn.Identity"}
    if getattr(value, "shape", None) == ():
        return value.item()
    return value if value is None or type(value) in (bool, int, float, str) else LIVE
