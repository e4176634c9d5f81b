"""Telling when two names that people typed are one."""

import re
import unicodedata
from collections.abc import Callable, Iterable

from datamodules.errors import InputError

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def composed(name: str) -> str:
    """A name with its accents in Unicode's composed form."""
    return unicodedata.normalize("NFC", name)


def folded(name: object) -> str:
    """A name without regard to letter case, spacing or the way its accents are encoded."""
    return composed(" ".join(composed(str(name)).split()).casefold())


def _folded_number(name: str) -> str:
    """Joined exports may have one number as both `13` and `13.0`."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", folded(name))


def respelling(names: Iterable[str], key: Callable[[str], str] = _folded_number) -> tuple[str, str] | None:
    """The first two different names that have one key."""
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(key(name), name)) != name:
            return other, name
    return None


def require_one_encoding(names: Iterable[str], where: object) -> None:
    """macOS writes é as two characters. Taken for two classes, its spellings could fall in different splits."""
    if pair := respelling(names, composed):
        raise InputError(
            f"{where} has {pair[0]!r} twice, with its accents encoded in two ways: {pair[0]!a} and {pair[1]!a}. "
            "Merge them under one name."
        )
