"""LightningCLI, set up to parse a command's options on top of a preset's or a run's settings."""

import argparse
import json
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import yaml
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from datamodules import EpisodicDataModule, InputError
from fewshot.cli.progress import StepProgress
from fewshot.learner import MetaLearner
from fewshot.recipes import class_path, resolve
from fewshot.runs.folder import Config

TRAINER_DEFAULTS = {"devices": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}
TRUST_HELP = "Modules whose classes a stored run may build, beyond this package's."


class Parser(argparse.ArgumentParser):
    """For the commands that need no Trainer."""

    def __init__(self, command: str, description: str | None = None, **kwargs: Any) -> None:
        super().__init__(f"fewshot {command}", description=description, allow_abbrev=False, **kwargs)

    def error(self, message: str) -> Any:
        raise InputError(f"{message}. See `{self.prog} --help`.")


class Command(LightningCLI):
    """Parses, and builds nothing until asked: a run's checks come first.

    Attributes:
        settings: Every option's resolved value, as primitives.
    """

    def __init__(self, command: str, description: str | None, base: Config, options: Sequence[str]) -> None:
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

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(_with_nested_nulls(args))
        except argparse.ArgumentError as error:
            advice = "Add --print_config to a working command to list its options."
            raise InputError(f"{_condensed(str(error))} {advice}") from None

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


def _with_nested_nulls(options: list[str]) -> list[str]:
    """Spell `--model.network.x null` as configuration: jsonargparse 4 would pass on the text "None"."""
    options = [part for option in options for part in re.sub(r"^(--\S+)=null$", "\\1\0null", option).split("\0")]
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
    named = {"class_path": class_path(resolve(value["class_path"], None))} if "class_path" in value else {}
    return {key: _canonical(item) for key, item in value.items()} | named
