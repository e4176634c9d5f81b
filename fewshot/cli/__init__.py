"""The `fewshot` command."""

import importlib
import os
import sys
from collections.abc import Sequence

from datamodules import InputError
from fewshot.cli.process import configure_process

COMMANDS = {
    "presets": ("presets", "list the presets, or show one"),
    "fit": ("fit", "meta-train, or resume a run"),
    "validate": ("evaluate", "score a run on validation episodes"),
    "test": ("evaluate", "score a run on test episodes"),
    "predict": ("predict", "label new images or rows from a few examples"),
    "export": ("export", "write an adapted predictor as .pt2 or ONNX"),
    "compare": ("compare", "put runs side by side"),
}
BAD_INPUT = 2


def run(arguments: Sequence[str]) -> int:
    """Run a command line in this process, and return its exit status. Bad input raises `InputError`."""
    command, *options = map(str, arguments or ["--help"])
    if command in ("-h", "--help"):
        lines = "".join(f"  {name:<10}{about}\n" for name, (_, about) in COMMANDS.items())
        print(f"usage: fewshot COMMAND [options]\n\n{lines}\nEach command has its own --help.")
        return 0
    if command not in COMMANDS:
        raise InputError(f"There is no command {command!r}. Choose from: {', '.join(COMMANDS)}.")
    return importlib.import_module(f"fewshot.cli.{COMMANDS[command][0]}").main(command, options)


def main() -> None:
    configure_process()
    # A `class_path` may name a file in the working folder. That folder may be a stranger's run, and libraries
    # try optional imports, so it is searched only when the user's own classes are in play.
    if sys.argv[1:2] == ["fit"] or any(argument.startswith("--trust") for argument in sys.argv):
        sys.path.append(os.getcwd())
    try:
        sys.exit(run(sys.argv[1:]))
    except (InputError, OSError) as error:
        print(f"fewshot: error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(130)
