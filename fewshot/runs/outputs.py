"""The one rule for every output: a file is replaced only if it is, byte for byte, what a command wrote."""

import hashlib
import os
import re
import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, BinaryIO

from datamodules import InputError
from datamodules.storage.files import atomic_write, cache_folder

OVERWRITE_HELP = "Replace an output even if you have edited it, or this package did not write it."
TERMINATED = 143
_RUN_FILES = re.compile(
    r"config\.yaml|(checkpoints|tensorboard)(/.*)?|results/(test|validate)(-.*)?\.(json|png|pdf|gif)"
)


class Outputs:
    """Where one command writes. The cache folder remembers a digest of everything that a command has written.

    Args:
        inputs: What the command reads, which it never replaces.
        overwrite: Whether to replace any other file.
    """

    def __init__(self, inputs: Iterable[Path | str | None] = (), overwrite: bool = False) -> None:
        self.inputs, self.overwrite = [Path(path) for path in inputs if path], overwrite

    def claim(self, *paths: Path) -> None:
        """Refuse, before the work starts, any of the files that the user has named which could not be written."""
        places = {Path(os.path.realpath(path)) for path in paths}
        if any(place.is_symlink() for place in places):
            raise InputError(f"One of {', '.join(map(str, paths))} is a link that leads to itself. Name another file.")
        if len(places) < len(paths) or any(places.intersection(place.parents) for place in places):
            raise InputError(f"Each output needs a file of its own, and these are {', '.join(map(str, paths))}.")
        for path in paths:
            if run := _run_that_keeps(path):
                raise InputError(f"{path} is one of the files that the run in {run} keeps. Name another file.")
            self.check(path)

    def check(self, path: Path) -> None:
        """Refuse `path` if it holds anything that would be lost."""
        if not path.exists():
            if not (parent := _nearest_folder(path.resolve())).is_dir():
                raise InputError(f"Cannot write {path}: {parent} is not a folder.")
        elif any(source.exists() and path.samefile(source) for source in self.inputs):
            raise InputError(f"Writing there would overwrite the input {path}. Name another file.")
        elif not path.is_file():
            raise InputError(f"{path} is not an ordinary file, so it will not be overwritten. Name another.")
        elif not (self.overwrite or _is_unchanged_output(path)):
            edited = _mark_of_place(path).exists()
            if edited or not _run_that_keeps(path):
                state = "has changed since a command wrote it" if edited else "is not known as a command's output"
                raise InputError(f"{path} {state}, so it will not be overwritten. Move it, or give --overwrite.")

    @contextmanager
    def open(self, path: Path) -> Iterator[BinaryIO]:
        """A nameless file, of which a kill leaves nothing. Its contents go to `path` once they are whole."""
        target = path.resolve()  # A symbolic link stays one.
        with TemporaryFile(dir=_nearest_folder(target)) as draft:
            yield draft  # type: ignore[misc]
            self.check(path)  # Again, since the work may have been long.
            with _exit_on_sigterm():
                if path.exists() and not (self.overwrite or _is_unchanged_output(path)):
                    _set_aside(target)
                with suppress(OSError):  # Without the marks, the next command only asks for --overwrite.
                    for mark in (_mark_of_contents(draft), _mark_of_place(path)):
                        mark.parent.mkdir(parents=True, exist_ok=True)
                        mark.touch()
                draft.seek(0)
                # Replacing a file would part it from its other hard links.
                linked = target.exists() and target.stat().st_nlink > 1
                with target.open("wb") if linked else atomic_write(target) as file:
                    shutil.copyfileobj(draft, file)

    def write(self, path: Path, contents: bytes) -> None:
        with self.open(path) as file:
            file.write(contents)


def _run_that_keeps(path: Path) -> Path | None:
    for real in (path.resolve(), path.absolute()):
        for folder in real.parents:
            is_run = (folder / "config.yaml").is_file() and any(folder.glob("checkpoints/*.ckpt"))
            if is_run and _RUN_FILES.fullmatch(real.relative_to(folder).as_posix()):
                return folder
    return None


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in path.parents if folder.exists())


def _mark_of_contents(file: IO[bytes]) -> Path:
    file.seek(0)
    return cache_folder() / "outputs" / hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def _mark_of_place(path: Path) -> Path:
    return cache_folder() / "outputs" / hashlib.sha256(b"place " + os.fsencode(path.resolve())).hexdigest()


def _is_unchanged_output(path: Path) -> bool:
    with path.open("rb") as file:
        return not path.stat().st_size or _mark_of_contents(file).exists()


def _set_aside(path: Path) -> None:
    """A run from another machine or release can be tested again, and loses none of the results that it came with."""
    names = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    shutil.copy2(path, copy := next(name for name in names if not name.exists()))
    print(f"Kept the earlier {path.name} as {copy}")


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """By default the signal ends the process at once, with no chance to remove a partial file."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
