"""LightningCLI, set up to parse a command's options on top of a preset's or a run's settings."""

import argparse
import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from torch import nn

import datamodules
import fewshot
from datamodules import EpisodicDataModule, InputError
from fewshot.cli.arguments import mistyped, option_names
from fewshot.cli.progress import StepProgress
from fewshot.learners.base import MetaLearner
from fewshot.recipes.building import flatten, resolve, with_defaults
from fewshot.recipes.recording import class_path
from fewshot.runs.folder import Config
from fewshot.runs.options import TRAINER_DEFAULTS

_CLASSES = ("model", "data", "model.network")
# LightningCLI's names for these two are taken as well.
_OUTER = {
    "optimizer": "optimizer",
    "lr_scheduler": "schedule",
    "model.optimizer": "optimizer",
    "model.schedule": "schedule",
}


class Command(LightningCLI):
    """Parses, and builds nothing until asked: a run's checks come first.

    Attributes:
        settings: Every option's resolved value, as primitives.
        typed: The dotted names of the options that the user gave, on the line or in a file.
    """

    def __init__(self, command: str, description: str | None, base: Config, options: Sequence[str]) -> None:
        options = [part for word in options for part in (word.split("=", 1) if word.startswith("--") else [word])]
        options = ["--help" if word == "--help_all" else word for word in options]
        self._base, self._given = base, _given(options)
        self.typed = set(self._given)
        _import_classes(flatten(base) | self._given)
        options, outer = _without_outer_arguments(options)
        super().__init__(
            MetaLearner,
            EpisodicDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={"prog": f"fewshot {command}", "description": description, "exit_on_error": False},
            args=[*(["--config", json.dumps(base)] if base else []), *options],
            run=False,
        )
        self.settings: Config = _canonical(yaml.safe_load(self.parser.dump(self.config, skip_none=False)))
        _settle_outer_loop(self.settings, outer)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(_with_nested_nulls(args))
        except argparse.ArgumentError as error:
            message = _condensed(str(error))
            if re.search("nrecognized|not (expected|accepted)|does not accept|No action", str(error)):
                message = mistyped(self._given, self._known(parser)) or message
            raise InputError(f"{message} Add --print_config to a working command to list its options.") from None

    def _known(self, parser: LightningArgumentParser) -> list[str]:
        known = option_names(parser._option_string_actions)
        for prefix in _CLASSES:
            path = self._given.get(prefix) or flatten(self._base).get(prefix)
            with suppress(InputError):
                known += flatten(with_defaults({"class_path": class_path(resolve(path, None))}), prefix)
        return [*known, *_CLASSES]

    def instantiate_classes(self) -> None:
        """Deferred: the network's sizes come from the data, and a refused command must create nothing."""

    def build_trainer(self, callbacks: list[Callback], **overrides: Any) -> Trainer:
        """The configured Trainer. `plugins` and a `logger` list are added to the user's."""
        config = self.config.clone()
        config.pop("model")
        config.pop("data")
        options = dict(self.parser.instantiate(config).trainer.items(nested=False))
        options["callbacks"] = [*_listed(options["callbacks"]), *callbacks]
        options["plugins"] = [*_listed(options["plugins"]), *overrides.pop("plugins", [])]
        if options["logger"] is not False and "logger" in overrides:
            options["logger"] = overrides["logger"] and [*overrides["logger"], *_listed(options["logger"])]
        overrides.pop("logger", None)
        if options["enable_progress_bar"] is not False:
            options["callbacks"].append(StepProgress())
        try:
            return Trainer(**options | overrides)
        except (MisconfigurationException, ValueError) as error:
            raise InputError(f"The Trainer's settings are wrong: {error}") from error


def _given(options: list[str]) -> Config:
    """What the user set, in files and on the line, by dotted name. The parser reports what cannot be read."""
    given: Config = {}
    for word, value in pairwise([*options, ""]):
        if word in ("--config", "-c"):
            with suppress(OSError, yaml.YAMLError):
                given |= flatten(yaml.safe_load(value if value.startswith("{") else Path(value).read_bytes()))
        elif names := option_names([word]):
            with suppress(yaml.YAMLError):
                value = yaml.safe_load(value)
            given |= flatten(value, names[0])
    return given


def _import_classes(settings: Config) -> None:
    """The parser would report an error in the user's module as a wrong option, and knows only imported classes."""
    for package in (datamodules, fewshot):
        for name in package.__all__:
            if name[0].isupper():
                getattr(package, name)
    for prefix in _CLASSES:
        if (
            isinstance(path := settings.get(prefix), str)
            and re.fullmatch(r"\w+(\.\w+)+", path)
            and not Path(path).exists()
        ):
            maker = resolve(path, None)
            if prefix == "model.network" and inspect.isfunction(maker):  # It takes a factory only if it says so.
                maker.__annotations__.setdefault("return", nn.Module)


def _without_outer_arguments(options: list[str]) -> tuple[list[str], dict[str, Config]]:
    """Take out the arguments of an optimiser or scheduler, such as `--optimizer.momentum 0.9`."""
    rest, outer, words = [], {name: {} for name in _OUTER.values()}, iter(options)  # type: ignore[var-annotated]
    for word in words:
        owner, _, name = "".join(option_names([word])).rpartition(".")
        if owner in _OUTER:
            outer[_OUTER[owner]][name] = _number(yaml.safe_load(next(words, "")))
        else:
            rest.append(word)
    return rest, outer


def _number(value: Any) -> Any:
    """YAML takes 1e-3 for text."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+e-?\d+", value) else value


def _settle_outer_loop(settings: Config, outer: dict[str, Config]) -> None:
    """However an optimiser or scheduler was named, make it the learner's option, and its rate the learner's `lr`."""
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
            given = recipe.get("init_args", {}) | recipe.get("dict_kwargs", {}) | outer[name]
            if name == "optimizer" and "lr" in given:
                arguments["lr"] = given.pop("lr")
            arguments[name] = {"class_path": path, "init_args": given}
            resolve(path, None)
        elif outer[name]:
            raise InputError(
                f"--model.{name}.{min(outer[name])} needs --model.{name} to be a class path, such as {home}.X."
            )
        elif choice:
            arguments[name] = choice


def _with_nested_nulls(options: list[str]) -> list[str]:
    """Spell `--model.network.x null` as configuration: jsonargparse 4 would pass on the text "None"."""
    for i, (key, value) in enumerate(pairwise(list(options))):
        path = key.removeprefix("--").replace(".init_args", "").split(".")
        if value == "null" and key.startswith("--model.") and len(path) > 2:
            nested: Any = {path.pop(): None}
            for name in reversed(path):
                nested = {name: {"init_args": nested}}
            options[i : i + 2] = "--config", json.dumps(nested)
    return options


def _condensed(message: str) -> str:
    """The option and the cause, out of a message that walks through every type that was tried."""
    noise = r"Parser key|Does not validate|Subtypes|Errors:|Given value type|Problem with given|NestedArg"
    lines = [line.strip(" -") for line in message.splitlines()]
    causes = [line for line in lines if line and not re.search(noise, line)]
    causes = [re.sub(r"<class '([\w.]+)'>", r"\1", line).rstrip(".") for line in causes if "NoneType" not in line]
    option = ".".join(re.findall(r'Parser key "([^"]+)"', message))
    return (f"--{option}: " if option else "") + ". ".join(list(dict.fromkeys(causes))[:3] or [message])[:400] + "."


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, True) else [value]


def _canonical(value: Any) -> Any:
    """Name this package's classes by their public paths."""
    if not isinstance(value, dict):
        return value
    own = str(value.get("class_path")).startswith(("fewshot.", "datamodules."))
    named = {"class_path": class_path(resolve(value["class_path"], None))} if own else {}
    return {key: _canonical(item) for key, item in value.items()} | named
