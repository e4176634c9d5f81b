"""A plain parser, for the commands that need no Trainer, and guesses at mistyped options."""

import argparse
import difflib
import re
from collections.abc import Collection, Iterable
from typing import Any

from datamodules.errors import InputError

TRUST_HELP = "Modules whose classes a stored run may build, beyond this package's."
_OTHERS_NAMES = {"epochs": "max_steps", "steps": "max_steps", "device": "accelerator", "batch_size": "tasks_per_step"}


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None = None, **kwargs: Any) -> None:
        super().__init__(f"fewshot {command}", description=description, allow_abbrev=False, **kwargs)
        self._typed: list[str] = []

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._typed = option_names(args)
        for name in ("query", "classifier", "classes"):
            if self._typed.count(name) > 1:
                raise InputError(f"--{name} is given more than once, and only one would count. Join the files.")
        return super().parse_args(args, namespace)

    def error(self, message: str) -> Any:
        known = [option.lstrip("-") for option in self._option_string_actions]
        raise InputError(f"{mistyped(self._typed, known) or f'{message}.'} See `{self.prog} --help`.")


def option_names(words: Iterable[str]) -> list[str]:
    """The dotted names among a command's words."""
    names = (match[1] for word in words if (match := re.match(r"--([\w.-]+)", word)))
    return [re.sub(r"\.(init_args|dict_kwargs|class_path)", "", name) for name in names]


def mistyped(typed: Iterable[str], known: Collection[str]) -> str | None:
    """A message for the first option that is not known, with the nearest that is."""
    for name in (name for name in typed if name not in known):
        word = name.rpartition(".")[2].replace("-", "_")
        word = _OTHERS_NAMES.get(word, word)
        # The right word under the wrong prefix, or none, is as common as a slip within it.
        guesses = [other for other in known if other.rpartition(".")[2] == word]
        guesses = guesses or difflib.get_close_matches(name, known, 1, 0.8)
        words = {other.rpartition(".")[2]: other for other in known}
        guesses = guesses or [words[near] for near in difflib.get_close_matches(word, words, 1)]
        return f"There is no option --{name}." + "".join(f" Did you mean --{guess}?" for guess in guesses[:1])
    return None
