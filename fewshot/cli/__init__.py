"""The `fewshot` command. This file imports nothing slow, so that `--help` answers at once."""

import difflib
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from datamodules.errors import InputError

COMMANDS = {
    "presets": ("presets", "list the presets, or show one"),
    "fit": ("fit", "meta-train, or resume a run"),
    "validate": ("evaluate", "score a run on validation episodes"),
    "test": ("evaluate", "score a run on test episodes"),
    "suggest": ("suggest", "choose which inputs to label next"),
    "predict": ("predict", "label new images, texts or rows from a few examples"),
    "export": ("export", "write an adapted predictor as .pt2 or ONNX"),
    "compare": ("compare", "put runs side by side"),
}
BAD_INPUT, INTERRUPTED = 2, 130


def run(arguments: Sequence[str]) -> int:
    """Run a command line in this process, and return its exit status. Bad input raises `InputError`."""
    command, *options = map(str, arguments or ["--help"])
    if command in ("-h", "--help"):
        lines = "".join(f"  {name:<10}{about}\n" for name, (_, about) in COMMANDS.items())
        print(f"usage: fewshot COMMAND [options]\n\n{lines}\nEach command has its own --help. See also --version.")
        return 0
    if command == "--version":
        print("fewshot", importlib.import_module("importlib.metadata").version("fewshot"))
        return 0
    if command not in COMMANDS:
        guess = "".join(
            f" Did you mean {name}?"
            for name in difflib.get_close_matches(command.lower().replace("train", "fit"), COMMANDS, 1)
        )
        raise InputError(f"There is no command {command!r}.{guess} Choose from: {', '.join(COMMANDS)}.")
    try:
        return _module(command).main(command, options)
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or any(x in str(error) for x in ("out of memory", "allocate memory"))):
            raise
        advice = "a smaller --model.tasks_per_chunk, which a resumed run accepts, or with smaller episodes"
        if COMMANDS[command][0] not in ("fit", "evaluate"):
            advice = "fewer examples or columns, or smaller images"
        raise InputError(f"The job ran out of memory. Run it again with {advice}.") from error


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"fewshot.cli.{COMMANDS[command][0]}")


def load(command: str) -> None:
    """Import a command. Libraries turn an interruption of their imports into other errors, so Ctrl-C just exits."""
    before = signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    gc.disable()  # Imports make a million lasting objects, and going through them takes a second, and more at exit.
    _module(command)
    importlib.import_module("fewshot.cli.process").configure_process()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, before)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A console's code page may lack λ or ±.
            stream.reconfigure(errors="backslashreplace")
    try:
        if (command := "".join(sys.argv[1:2])) in COMMANDS.keys() - {"presets"}:
            load(command)
        # A `class_path` may name a file in the working folder. That folder may be an untrusted run, and libraries
        # try optional imports, so it is searched only when the user's own classes are in play.
        own = ("--trust", "--preset", "--config", "--model", "--data", "-c") if command == "fit" else ("--trust",)
        if any(argument.startswith(own) for argument in sys.argv):
            sys.path.append(os.getcwd())
        sys.exit(run(sys.argv[1:]))
    except (InputError, OSError) as error:
        if isinstance(error, OSError) and importlib.import_module("fewshot.recipes.ownership").raised_in_users_code(
            error
        ):
            raise
        print(f"fewshot: error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
