"""The one cache of embeddings: SQLite, keyed by an input's contents and by all that the model does to it."""

import hashlib
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import InputError, warn_once
from datamodules.storage.files import cache_folder

LIMIT_VARIABLE, _USUAL_GIGABYTES = "FEWSHOT_EMBEDDINGS_GB", "2"
_KEYS_AT_ONCE, _SECONDS_TO_WAIT = 500, 30
_DAMAGED = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
# A connection belongs to the process and the thread that made it.
_connections: dict[tuple[Path, int, int], sqlite3.Connection] = {}


def size_limit() -> float:
    """In bytes. At 0, the cache is neither read nor written."""
    text = os.environ.get(LIMIT_VARIABLE) or _USUAL_GIGABYTES
    with suppress(ValueError):
        if float(text) >= 0:
            return 1e9 * float(text)
    raise InputError(f"{LIMIT_VARIABLE} must be a number of gigabytes, or 0 for no cache, but is {text!r}.")


@contextmanager
def _database() -> Iterator[sqlite3.Connection | None]:
    """One transaction. Whatever goes wrong with the cache, the job goes on without it."""
    path = cache_folder() / "embeddings.sqlite"
    owner, connection = (path, os.getpid(), threading.get_ident()), None
    try:
        if size_limit() and not (connection := _connections.get(owner)):
            path.parent.mkdir(parents=True, exist_ok=True)
            opened = sqlite3.connect(path, timeout=_SECONDS_TO_WAIT)
            opened.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB UNIQUE, value BLOB)")
            connection = _connections[owner] = opened
    except (OSError, sqlite3.Error) as error:
        _give_up(path, owner, error)
    if connection is None:
        yield None
        return
    try:
        with connection:
            yield connection
    except sqlite3.Error as error:
        _give_up(path, owner, error)


def _give_up(path: Path, owner: tuple[Path, int, int], error: Exception) -> None:
    _connections.pop(owner, None)
    if getattr(error, "sqlite_errorcode", None) in _DAMAGED:
        with suppress(OSError):
            path.unlink()
            return
    warn_once(f"Embeddings are not being cached in {path}: {error}. Set FEWSHOT_CACHE to another folder.")


class EmbeddingCache:
    """What one model has made of inputs before. Past the size limit, the oldest entries go first.

    Args:
        model: Everything besides an input that decides its embedding: the weights' digest and the preprocessing.
    """

    def __init__(self, *model: object) -> None:
        self._model = hashlib.sha256(ascii(model).encode()).digest()

    def _key(self, contents: bytes) -> bytes:
        return hashlib.sha256(self._model + contents).digest()

    def get(self, contents: Sequence[bytes]) -> dict[bytes, bytes]:
        """The stored values of those that have one."""
        by_key, found = {self._key(each): each for each in contents}, dict[bytes, bytes]()
        keys = list(by_key)
        with _database() as database:
            for start in range(0, len(keys) if database else 0, _KEYS_AT_ONCE):
                assert database
                part = keys[start : start + _KEYS_AT_ONCE]
                rows = database.execute(
                    f"SELECT key, value FROM entries WHERE key IN ({','.join('?' * len(part))})", part
                )
                found |= {by_key[key]: value for key, value in rows}
        return found

    def put(self, values: Mapping[bytes, bytes]) -> None:
        with _database() as database:
            if database and values:
                rows = ((self._key(contents), value) for contents, value in values.items())
                database.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?)", rows)
                _evict(database)

    def embedded(self, contents: Sequence[bytes], embed: Callable[[list[int]], Tensor]) -> Tensor:
        """A float32 row on the CPU for each of `contents`. `embed` gives those at the positions that are not stored."""
        found = self.get(contents)
        if missing := {each: position for position, each in enumerate(contents) if each not in found}:
            vectors = embed(list(missing.values())).float().cpu().numpy()
            found |= dict(zip(missing, map(np.ndarray.tobytes, vectors), strict=True))
            sound = np.isfinite(vectors).all(1)
            self.put({each: found[each] for each, finite in zip(missing, sound, strict=True) if finite})
        return vectors_of([found[each] for each in contents])


def vectors_of(values: Sequence[bytes]) -> Tensor:
    return torch.frombuffer(bytearray().join(values), dtype=torch.float32).view(len(values), -1)


def _evict(database: sqlite3.Connection) -> None:
    """Drop a tenth at a time. New entries reuse the pages, so the file stops growing."""

    def used() -> int:
        pages, free, size = (
            database.execute(f"PRAGMA {x}").fetchone()[0] for x in ("page_count", "freelist_count", "page_size")
        )
        return (pages - free) * size

    while used() > size_limit():
        first, last = database.execute(
            "SELECT (SELECT min(rowid) FROM entries), (SELECT max(rowid) FROM entries)"
        ).fetchone()
        if first is None:
            return
        database.execute("DELETE FROM entries WHERE rowid <= ?", [first + (last - first) // 10])


def weights_digest(weights: Iterator[Tensor]) -> list[bytes]:
    """A digest of each tensor, sorted."""
    return sorted(hashlib.sha256(x.detach().cpu().contiguous().numpy().data).digest() for x in weights)
