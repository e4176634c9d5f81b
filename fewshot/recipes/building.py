"""Building what a recipe describes, and refusing a stored one that would run untrusted code."""

import difflib
import importlib
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from datamodules import InputError
from fewshot.recipes.recording import LIVE, OWN_PACKAGES, Recorded, constructor_parameters, describe

_TORCH_CLASSES = {"Identity", "Flatten", "Linear"}
# These need the weights, or an optimiser, so their recipes wait for the outer loop.
_BUILT_LATER = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler

_weights_follow = ContextVar("weights_follow", default=False)
weights_will_follow = _weights_follow.get


@contextmanager
def weights_to_follow() -> Iterator[None]:
    """Build without downloading or moving the global generator: a checkpoint is about to supply the weights."""
    token = _weights_follow.set(True)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        _weights_follow.reset(token)


def resolve(path: Any, trust: Collection[str] | None) -> Callable[..., Any]:
    """Import a class or a factory function. With `trust`, only a known one, or one from a trusted module."""
    if isinstance(path, type):
        return path
    module, _, name = str(path).rpartition(".")
    trusted = trust is None or any(module == m or module.startswith(f"{m}.") for m in trust)
    if not (trusted or _is_known(module, name)):
        raise InputError(
            f"This run names the class {path!r}, and loading it would run that module's code. If you trust "
            f"it, pass --trust {module}, or trust=[{module!r}] in Python."
        )
    if not module:
        raise InputError(f"{path!r} is not an import path, such as my_module.MyClass.")
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module was found, and one of its own imports failed.
        raise InputError(f"Cannot import {path} ({error}). Put its module on PYTHONPATH.") from error
    if not callable(found := getattr(imported, name, None)):
        guess = "".join(f" Did you mean {module}.{x}?" for x in difflib.get_close_matches(name, dir(imported), 1))
        raise InputError(f"{module} has no class or function called {name!r}.{guess}")
    return found


def _is_known(module: str, name: str) -> bool:
    if module in OWN_PACKAGES:
        package = importlib.import_module(module)
        return name in package.__all__ and isinstance(getattr(package, name), type)
    if module.startswith("torchvision.models"):
        return name in importlib.import_module("torchvision.models").list_models()
    if module.startswith("torch.optim") and (home := sys.modules.get(module) or torch.optim):
        return _waits(getattr(home, name, None) or getattr(torch.optim, name, None))
    return module in ("torch.nn", "torch.nn.modules.linear", "torch.nn.modules.flatten") and name in _TORCH_CLASSES


def _waits(maker: Any) -> bool:
    return isinstance(maker, type) and issubclass(maker, _BUILT_LATER)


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
    if _waits(maker := resolve(value["class_path"], trust)):
        return value
    given = value.get("init_args", {}) | value.get("dict_kwargs", {})
    built = construct(maker, **build(given, trust))
    if isinstance(built, Recorded) and isinstance(maker, type):
        # Users' own networks have no record of themselves, but the recipe that made them is one.
        built.init_args |= {name: describe(given[name]) for name in given if built.init_args[name] == LIVE}
    return built


def construct(maker: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`maker(...)`. Arguments that it does not take are bad input, and any other error is its own."""
    try:
        return maker(*args, **kwargs)
    except TypeError as error:
        if not re.search(r"unexpected keyword argument|required (positional|keyword-only) argument", str(error)):
            raise
        names = re.findall(r"'(\w+)'", str(error))
        if not (set(names) & kwargs.keys() or (error.__traceback__ and not error.__traceback__.tb_next)):
            raise
        raise InputError(f"Cannot build {maker.__name__}: {error}") from error


def own_class(path: object) -> type | None:
    """The public class of this package that `path` names, if it names one."""
    module, _, name = str(path).rpartition(".")
    return (
        getattr(importlib.import_module(module), name) if module in OWN_PACKAGES and _is_known(module, name) else None
    )


def with_defaults(value: Any) -> Any:
    """Settings in which this package's classes have their defaults spelled out. Stored ones are `migrated` instead."""
    if not isinstance(value, dict):
        return value
    value = {key: with_defaults(item) for key, item in value.items()}
    if cls := own_class(value.get("class_path")):
        parameters = constructor_parameters(cls).values()
        defaults = {p.name: describe(p.default) for p in parameters if p.default is not p.empty}
        value["init_args"] = defaults | value.get("init_args", {})
    return value


def check_stored(recipe: Any, trust: Collection[str]) -> None:
    """Refuse a stored recipe that would make the command-line parser import anything untrusted.

    The parser reads a bare string as an import path wherever a class is expected.
    """
    fields = {"class_path", "init_args", "dict_kwargs"}
    if not isinstance(recipe, dict) or not recipe.get("class_path") or recipe.keys() - fields:
        raise InputError(f"The run's settings are damaged: {recipe!r:.80} does not describe a class.")
    parameters = constructor_parameters(maker := resolve(recipe["class_path"], trust))
    # A factory's arguments never reach the parser, and the user has vouched for another module's class.
    factory, vouched = not isinstance(maker, type), not _is_known(*recipe["class_path"].rpartition(".")[::2])
    for name, value in (recipe.get("init_args", {}) | recipe.get("dict_kwargs", {})).items():
        if name not in parameters and not (factory or vouched):
            raise InputError(f"The run's settings are damaged: {recipe['class_path']} has no option {name!r}.")
        annotation = str(getattr(parameters.get(name), "annotation", ""))
        takes_text = factory or re.search(r"\b(str|Literal|Path|enum)\b", annotation)
        if isinstance(value, dict) and "class_path" in value:
            check_stored(value, trust)
        elif isinstance(value, str) and "Callable" in annotation and "." in value:
            resolve(value, trust)
        elif not _is_inert(value, bool(takes_text) or (vouched and "." not in str(value))):
            raise InputError(f"The run's settings are damaged: {name} cannot be {value!r:.80}.")


def _is_inert(value: Any, takes_text: bool) -> bool:
    if isinstance(value, dict):
        return takes_text and "class_path" not in value and _is_inert(list(value.values()), takes_text)
    if isinstance(value, list):
        return all(_is_inert(item, takes_text) for item in value)
    return takes_text or not isinstance(value, str)


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """Settings under the dotted names that the command line uses."""
    if not isinstance(config, dict):
        return {prefix: config}
    flat: dict[str, Any] = {}
    for key, value in config.items():
        own = key in ("init_args", "dict_kwargs", "class_path")
        flat |= flatten(value, prefix if own else f"{prefix}.{key}".lstrip("."))
    return flat


def assign(settings: dict[str, Any], option: str, value: Any) -> None:
    """Set an option by its dotted name, such as `model.network.window`."""
    *path, last = option.split(".")
    for name in path:
        if not isinstance(settings.get(name), dict):
            raise InputError(f"There is no option {option!r}.")
        settings = settings[name].setdefault("init_args", {}) if "class_path" in settings[name] else settings[name]
    settings[last] = value
