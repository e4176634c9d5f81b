"""Objects as `class_path` and `init_args`: how checkpoints describe a learner without pickling it."""

import importlib
import inspect
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from torch import nn

from datamodules import InputError

Recipe = dict[str, Any]
LIVE = {"class_path": None}

_OWN_PACKAGES = ("fewshot", "datamodules")
_TORCH_CLASSES = {"Identity", "Flatten", "Linear"}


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
    return constructor_parameters(cls) if cls.__module__.split(".")[0] in _OWN_PACKAGES else _parameters(cls)


def constructor_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """The named parameters of a constructor, following `**kwargs` up the base classes."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" in vars(base):
            own = _parameters(base)
            found = {n: p for n, p in own.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} | found
            if not any(p.kind is p.VAR_KEYWORD for p in own.values()):
                break
    return found


def class_path(cls: type) -> str:
    """The shortest import path: `fewshot.MAML` stays valid when files move."""
    package = cls.__module__.split(".")[0]
    if package in _OWN_PACKAGES and getattr(importlib.import_module(package), cls.__name__, None) is cls:
        return f"{package}.{cls.__name__}"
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
    if type(value) is nn.Identity:
        return {"class_path": "torch.nn.Identity"}
    if getattr(value, "shape", None) == ():
        return value.item()
    return value if value is None or type(value) in (bool, int, float, str) else LIVE


def resolve(path: Any, trust: Collection[str] | None) -> type:
    """Import a class. With `trust`, refuse first unless it is a known one or lies in a trusted module."""
    module, _, name = str(path).rpartition(".")
    trusted = trust is None or any(module == m or module.startswith(f"{m}.") for m in trust)
    public = module in _OWN_PACKAGES and name in importlib.import_module(module).__all__
    stock = module in ("torch.nn", "torch.nn.modules.linear", "torch.nn.modules.flatten")
    if not (trusted or public or (stock and name in _TORCH_CLASSES)):
        raise InputError(
            f"This run names the class {path!r}, and loading it would run that module's code. If you trust "
            f"it, pass --trust {module}, or trust=[{module!r}] in Python."
        )
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {path} ({error}). Put its module on PYTHONPATH.") from error
    if not isinstance(found, type):
        raise InputError(f"{path} is not a class.")
    return found


def build(value: Any, trust: Collection[str] | None = None) -> Any:
    """Construct every recipe within `value`. `trust=None` is for recipes that the user wrote."""
    if isinstance(value, list):
        return [build(item, trust) for item in value]
    if not isinstance(value, dict):
        return value
    if "class_path" not in value:
        return {key: build(item, trust) for key, item in value.items()}
    if value["class_path"] is None:
        raise InputError(
            "This learner was given a live object, which a checkpoint cannot describe. Build the same "
            "network and call fewshot.load(path, network=...)."
        )
    cls = resolve(value["class_path"], trust)
    arguments = build(value.get("init_args", {}) | value.get("dict_kwargs", {}), trust)
    try:
        built = cls(**arguments)
    except TypeError as error:
        raise InputError(f"Cannot build {value['class_path']}: {error}") from error
    if isinstance(built, Recorded):
        # Users' own networks have no record of themselves, but the recipe that made them is one.
        given = value.get("init_args", {})
        built.init_args |= {name: describe(given[name]) for name in given if built.init_args[name] == LIVE}
    return built


def check_stored(recipe: Any, trust: Collection[str]) -> None:
    """Refuse a stored recipe that would make the command-line parser import anything untrusted.

    The parser reads a bare string as an import path wherever a class is expected.
    """
    if not isinstance(recipe, dict) or not recipe.get("class_path") or recipe.keys() - {"class_path", "init_args"}:
        raise InputError(f"The run's settings are damaged: {recipe!r:.80} does not describe a class.")
    parameters = constructor_parameters(resolve(recipe["class_path"], trust))
    for name, value in recipe.get("init_args", {}).items():
        if name not in parameters:
            raise InputError(f"The run's settings are damaged: {recipe['class_path']} has no option {name!r}.")
        takes_text = re.search(r"\b(str|Literal|Path|enum)\b", str(parameters[name].annotation))
        if isinstance(value, dict) and "class_path" in value:
            check_stored(value, trust)
        elif not _is_inert(value, bool(takes_text)):
            raise InputError(f"The run's settings are damaged: {name} cannot be {value!r:.80}.")


def _is_inert(value: Any, takes_text: bool) -> bool:
    if isinstance(value, dict):
        return takes_text and "class_path" not in value and _is_inert(list(value.values()), takes_text)
    if isinstance(value, list):
        return all(_is_inert(item, takes_text) for item in value)
    return takes_text or not isinstance(value, str)
