"""Telling when two names that people typed are one."""

import unicodedata
from collections.abc import Callable, Iterable

from datamodules.errors import InputError


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def folded(name: object) -> str:
    """A name without regard to letter case, spacing or the way its accents are encoded."""
    return _composed(" ".join(str(name).split()).casefold())


def respelling(names: Iterable[str], key: Callable[[str], str] = folded) -> tuple[str, str] | None:
    """The first two different names that have one key."""
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(key(name), name)) != name:
            return other, name
    return None


def require_one_encoding(names: Iterable[str], where: object) -> None:
    """macOS writes é as two characters. Taken for two classes, its spellings could fall in different splits."""
    if pair := respelling(names, _composed):
        raise InputError(
            f"{where} has {pair[0]!r} twice, with its accents encoded in two ways: {pair[0]!a} and {pair[1]!a}. "
            "Merge them under one name."
        )
