"""The one rule for where a command may write: never over an input, a run's own files, or anything of the user's."""

import mmap
import re
from collections.abc import Iterable
from pathlib import Path

from datamodules import InputError

_RUN_FILES = re.compile(r"config\.yaml|(checkpoints|tensorboard)(/.*)?|results/(test|validate)(-.*)?\.(json|png|pdf)")


def claim(path: Path, signature: bytes, inputs: Iterable[Path | str | None] = ()) -> None:
    """Refuse `path` unless it is new, empty, or an earlier output of the same kind.

    Args:
        path: Where the command is to write.
        signature: A regular expression that every output of this kind matches.
        inputs: What the command reads.
    """
    real = path.resolve()
    for folder in real.parents:
        is_run = (folder / "config.yaml").is_file() and any(folder.glob("checkpoints/*.ckpt"))
        if is_run and _RUN_FILES.fullmatch(real.relative_to(folder).as_posix()):
            raise InputError(f"{path} is one of the files that the run in {folder} keeps. Name another file.")
    if not path.exists():
        if not (parent := next(folder for folder in real.parents if folder.exists())).is_dir():
            raise InputError(f"Cannot write {path}: {parent} is not a folder.")
        return
    if any(source and Path(source).exists() and path.samefile(source) for source in inputs):
        raise InputError(f"Writing there would overwrite the input {path}. Name another file.")
    if not path.is_file() or (path.stat().st_size and not _holds(path, signature)):
        raise InputError(
            f"{path} exists, and is not an earlier output of this command, so it will not be overwritten. "
            "Name another file, or remove that one."
        )


def _holds(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return bool(re.search(signature, contents))
