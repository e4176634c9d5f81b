"""LightningCLI, set up to parse a command's options on top of a preset's or a run's settings."""

import argparse
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
import yaml
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import datamodules
import fewshot
from datamodules import InputError, TaskStream
from fewshot.cli.arguments import mistyped, option_names
from fewshot.cli.progress import StepProgress
from fewshot.cli.repeats import split_words
from fewshot.cli.untyped import Untyped, config_of, import_path, value_of
from fewshot.learners.learner import Learner
from fewshot.recipes.building import flatten, resolve, with_defaults
from fewshot.recipes.recording import class_path
from fewshot.runs.folder import Config
from fewshot.runs.options import IN_TRAINING, TRAINER_DEFAULTS

_CLASSES = ("model", "data", "model.network")


class Command(LightningCLI):
    """Parses, and builds nothing until asked: a run's checks come first.

    Attributes:
        settings: Every option's resolved value, as primitives.
        typed: The dotted names of the options that the user gave, on the line or in a file.
        on_line: Those on the line.
    """

    def __init__(self, command: str, description: str | None, base: Config, options: Sequence[str]) -> None:
        options = ["--help" if word == "--help_all" else word for word in split_words(options)]
        self._base, self._given = base, given_in(options)
        self.typed, self.on_line = set(self._given), set(option_names(options))
        _import_classes(flatten(base) | self._given)
        untyped = Untyped([*(["--config", json.dumps(base)] if base else []), *options])
        super().__init__(
            Learner,
            TaskStream,
            subclass_mode_model=True,
            subclass_mode_data=True,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            parser_kwargs={
                "prog": f"fewshot {command}",
                "description": description,
                "exit_on_error": False,
                "allow_abbrev": False,
            },
            args=untyped.rest,
            run=False,
        )
        self.settings: Config = _canonical(yaml.safe_load(self.parser.dump(self.config, skip_none=False)))
        untyped.settle(self.settings, self.typed)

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
        offered = (
            name for name in known if name in self._given or not name.startswith("trainer.") or name[8:] in IN_TRAINING
        )
        return [*offered, *_CLASSES]

    def instantiate_classes(self) -> None:
        """Deferred: the network's sizes come from the data, and a refused command must create nothing."""

    def build_trainer(self, callbacks: list[Callback], **overrides: Any) -> Trainer:
        """The configured Trainer. `plugins` and a `logger` list are added to the user's."""
        config = self.config.clone()
        config.pop("model")
        config.pop("data")
        options = dict(vars(self.parser.instantiate_classes(config).trainer))
        options["callbacks"] = [*_listed(options["callbacks"]), *callbacks]
        options["plugins"] = [*_listed(options["plugins"]), *overrides.pop("plugins", [])]
        if options["logger"] is not False and "logger" in overrides:
            options["logger"] = overrides["logger"] and [*overrides["logger"], *_listed(options["logger"])]
        overrides.pop("logger", None)
        if options["enable_progress_bar"] is not False:
            options["callbacks"].append(StepProgress())
        if options["accelerator"] == "auto" and not torch.cuda.is_available():
            options["accelerator"] = "cpu"  # Lightning would take Apple's MPS.
        try:
            return Trainer(**options | overrides)
        except (MisconfigurationException, ValueError) as error:
            raise InputError(f"The Trainer's settings are wrong: {error}") from error


def given_in(options: list[str]) -> Config:
    """What the user set, in files and on the line, by dotted name."""
    given: Config = {}
    for word, value in pairwise([*options, ""]):
        if word in ("--config", "-c"):
            given |= flatten(config_of(value))
        elif names := option_names([word]):
            given |= flatten(value_of(value), names[0])
    return given


def _import_classes(settings: Config) -> None:
    """The parser would report an error in the user's module as a wrong option, and knows only imported classes."""
    for package in (datamodules, fewshot):
        for name in package.__all__:
            if (
                name[0].isupper() and name != "Classifier"
            ):  # It is no option's value, and scikit-learn is slow to import.
                getattr(package, name)
    for path in filter(None, (import_path(settings.get(prefix)) for prefix in _CLASSES)):
        resolve(path, None)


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
