"""The options that jsonargparse cannot type: those of a factory function, an optimiser or a scheduler.

They are set aside before it parses, and put into the settings afterwards.
"""

import inspect
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from lightning import Trainer

from datamodules import InputError
from fewshot.cli.arguments import option_names
from fewshot.recipes.building import resolve
from fewshot.runs.folder import Config

# LightningCLI's names for these two are taken as well.
_OUTER = {
    "optimizer": "optimizer",
    "lr_scheduler": "schedule",
    "model.optimizer": "optimizer",
    "model.schedule": "schedule",
}
_TRAINER_OPTIONS = inspect.signature(Trainer).parameters
_STAND_IN = {"class_path": "torch.nn.Identity"}


def value_of(word: str) -> Any:
    """A word of the command line as YAML, which by itself takes 1e-3 for text."""
    with suppress(yaml.YAMLError):
        return float(word) if re.fullmatch(r"-?\d+\.?\d*e-?\d+", word) else yaml.safe_load(word)
    return word


def config_of(word: str) -> Config:
    """What `--config` names. The parser reports whatever cannot be read."""
    with suppress(OSError, yaml.YAMLError):
        if isinstance(config := yaml.safe_load(word if word.startswith("{") else Path(word).read_bytes()), dict):
            return config
    return {}


def import_path(value: Any) -> str | None:
    path = value.get("class_path") if isinstance(value, dict) else value
    return path if isinstance(path, str) and re.fullmatch(r"\w+(\.\w+)+", path) and not Path(path).exists() else None


class Untyped:
    """Reads a command's words in order, as the parser does.

    Attributes:
        rest: The words that are left for the parser.
    """

    def __init__(self, words: list[str]) -> None:
        self._outer: dict[str, Config] = {name: {} for name in _OUTER.values()}
        self._factory: Config | None = None
        self.rest = list(self._sift(iter(words)))

    def _sift(self, words: Iterator[str]) -> Iterator[str]:
        for word in words:
            option = "config" if word == "-c" else "".join(option_names([word]))
            owner, _, name = option.rpartition(".")
            if owner in _OUTER:
                self._outer[_OUTER[owner]][name] = value_of(next(words, ""))
            elif owner == "model.network" and self._factory:
                self._factory["init_args"][name] = value_of(next(words, ""))
            elif option == "model.network" and (value := next(words, None)) is not None:
                yield from ("--model.network", json.dumps(_STAND_IN)) if self._takes(value_of(value)) else (word, value)
            elif option == "config" and (value := next(words, None)) is not None:
                model = (config := config_of(value)).get("model")
                arguments = model.get("init_args", model) if isinstance(model, dict) else None
                if {"checkpoint_seconds", "init_from"} <= config.keys() and isinstance(
                    trainer := config.get("trainer"), dict
                ):
                    # A run's own file lists every option of the Lightning that wrote it, which may be a later one.
                    config["trainer"] = {name: x for name, x in trainer.items() if name in _TRAINER_OPTIONS}
                    value = json.dumps(config) if config["trainer"] != trainer else value
                if isinstance(arguments, dict) and "network" in arguments and self._takes(arguments["network"]):
                    arguments["network"] = _STAND_IN
                    value = json.dumps(config)
                yield from (word, value)
            elif option == "model.adapted" and (patterns := next(words, "null")) != "null":
                # To YAML, a pattern that starts with * is an alias.
                yield from (
                    word,
                    json.dumps([x.strip(" '\"") for x in patterns.removeprefix("[").removesuffix("]").split(",")]),
                )
            else:
                yield from (word, "null") if option == "model.adapted" else (word,)

    def _takes(self, network: Any) -> bool:
        """Whether this names a factory function, or gives arguments to the one in force."""
        recipe = network if isinstance(network, dict) else {"class_path": network}
        if "class_path" in recipe and recipe["class_path"] != (self._factory or {}).get("class_path"):
            self._factory = None
            if (path := import_path(recipe)) and not isinstance(maker := resolve(path, None), type):
                # The sizes that it leaves open come from the data.
                sizes = [
                    p for p in inspect.signature(maker).parameters.values() if p.name in ("input_shape", "outputs")
                ]
                self._factory = {
                    "class_path": path,
                    "init_args": {p.name: None for p in sizes if p.default in (None, p.empty)},
                }
        if self._factory:
            self._factory["init_args"] |= recipe.get("init_args", {}) | recipe.get("dict_kwargs", {})
        return bool(self._factory)

    def settle(self, settings: Config, typed: Collection[str]) -> None:
        pairs = [(alias, f"model.{_OUTER[alias]}") for alias in ("optimizer", "lr_scheduler")]
        pairs += [
            (f"{owner}.{x}", f"model.{x}") for owner in ("optimizer", "model.optimizer") for x in ("lr", "weight_decay")
        ]
        for first, second in pairs:
            if first in typed and second in typed:
                raise InputError(f"--{first} and --{second} set the same thing. Give one of them.")
        if self._factory and settings.get("model"):
            settings["model"]["init_args"]["network"] = self._factory
        self._settle_outer_loop(settings)

    def _settle_outer_loop(self, settings: Config) -> None:
        """An optimiser or scheduler, however named, becomes the learner's option, and its rate the learner's `lr`."""
        arguments = (settings.get("model") or {}).get("init_args", {})
        for alias in ("optimizer", "lr_scheduler"):
            name, choice = _OUTER[alias], settings.pop(alias, None)
            home = "torch.optim" if name == "optimizer" else "torch.optim.lr_scheduler"
            recipe = choice or arguments.get(name)
            recipe = {"class_path": recipe} if isinstance(recipe, str) else dict(recipe or {})
            path = recipe.get("class_path", "")
            if path[:1].isupper() and "." not in path:
                path = f"{home}.{path}"
            if "." in path:
                given = recipe.get("init_args", {}) | recipe.get("dict_kwargs", {}) | self._outer[name]
                if name == "optimizer" and "lr" in given:
                    arguments["lr"] = given.pop("lr")
                arguments[name] = {"class_path": path, "init_args": given}
                resolve(path, None)
            elif self._outer[name]:
                raise InputError(f"--model.{name} takes arguments only as a class path, such as {home}.X.")
            elif choice:
                arguments[name] = choice
