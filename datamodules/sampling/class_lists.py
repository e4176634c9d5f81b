"""A benchmark's split, from the lists of classes that it is published with."""

import json
import re
from collections.abc import Collection
from itertools import combinations, zip_longest
from pathlib import Path, PurePosixPath

from datamodules.errors import InputError
from datamodules.sampling.episode import SPLITS, Split
from datamodules.storage.image_files import visible
from datamodules.storage.names import SPLIT_NAMES, folded

_SUFFIXES = (".txt", ".csv", ".tsv", ".json")
_HEADER = re.compile("(class|label|name|wnid|categor|folder)[a-z_ ]*")


def listed_classes(folder: Path, present: Collection[str]) -> dict[Split, list[str]]:
    """The names among `present` that the folder's `train`, `val` and `test` files list."""
    known = {folded(name): name for name in present}
    files = [path for path in visible(folder, "*") if path.suffix.lower() in _SUFFIXES]
    lists = {}
    for split in SPLITS:
        found = [path for path in files if SPLIT_NAMES.get(path.stem.lower()) == split]
        if len(found) != 1:
            raise InputError(f"{folder} must hold one {split}.txt, {split}.csv or {split}.json, and has {len(found)}.")
        lists[split] = _classes(found[0], known)
    for a, b in combinations(SPLITS, 2):
        if shared := set(lists[a]) & set(lists[b]):
            raise InputError(
                f"The {a} and {b} lists in {folder} share {len(shared)} class(es), such as {min(shared)!r}."
            )
    return lists


def _classes(path: Path, known: dict[str, str]) -> list[str]:
    """Of the one column that names class folders. Its first cell may be a header."""
    columns = [[cell for raw in column if (cell := raw.strip(" \t\"'"))] for column in _columns(path)]
    best = max(columns, key=lambda column: sum(folded(cell) in known for cell in column), default=[])
    if best and folded(best[0]) not in known and _HEADER.fullmatch(folded(best[0])):
        best = best[1:]
    if (absent := [cell for cell in best if folded(cell) not in known]) or not best:
        raise InputError(
            f"{path} lists no class."
            if not best
            else f"{path} lists {len(set(absent))} class(es) with no folder under --data.root, such as {absent[0]!r}. "
            "For a folder that these lists are not of, give --data.classes null."
        )
    return sorted({known[folded(cell)] for cell in best})


def _columns(path: Path) -> list[list[str]]:
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() != ".json":
            lines = text.splitlines()
            cells = zip_longest(*(re.split(r"[,;\t]", line) for line in lines), fillvalue="")
            return [lines, *map(list, cells)]
        listed = json.loads(text)
        if isinstance(listed, list):
            return [list(map(str, listed))]
        return [[PurePosixPath(root).name for root in listed["class_roots"]], list(map(str, listed["class_names"]))]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"Cannot read {path} ({error!r}). It must be UTF-8 text or CSV, or JSON with class_names and class_roots."
        ) from error
