"""An option that is given more than once stands for one command under each of its values."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from datamodules import InputError
from datamodules.storage.digests import digest_of
from fewshot.cli.arguments import option_names

MAX_COMBINATIONS = 200
# Repeating these adds to a list, or sets an option of its latest item.
_ACCUMULATING = re.compile(r"config|trust|trainer\.(callbacks|logger|plugins)\..*")


class Combination(NamedTuple):
    """A command's `options`, and the `values` that it takes for the repeated ones."""

    options: list[str]
    values: dict[str, str]

    @property
    def name(self) -> str:
        """Such as `lr=0.01,seed=2`, for a folder."""
        short = {"seed_everything": "seed=", "preset": ""}
        exact = ",".join(short.get(key, f"{key.rpartition('.')[2]}=") + value for key, value in self.values.items())
        safe = re.sub(r"[^a-z\d_.,=+-]+", "_", exact.lower())[:80].lstrip(".")
        return safe if safe == exact else f"{safe}-{digest_of(ascii(self.values).encode())[:6]}"


def split_words(options: Sequence[str]) -> list[str]:
    """`--a=b` as two words."""
    return [part for word in options for part in (word.split("=", 1) if word.startswith("--") else [word])]


def without(options: Sequence[str], name: str) -> list[str]:
    """The words, less an option and its value."""
    words = split_words(options)
    return [word for i, word in enumerate(words) if name not in words[max(0, i - 1) : i + 1]]


def _places(words: Sequence[str]) -> dict[str, list[int]]:
    """Where each option that takes one value stands."""
    places = defaultdict(list)
    for i, word in enumerate(words[:-1]):
        for name in option_names([word]):
            if not (_ACCUMULATING.fullmatch(name) or word.endswith("+") or words[i + 1].startswith("--")):
                places[name].append(i)
    return places


def keep_last(options: Sequence[str], *names: str) -> list[str]:
    """The words with only the last value of these options, or of all, as when a command is appended to."""
    words = split_words(options)
    repeated = (places for name, places in _places(words).items() if name in names or not names)
    dropped = {j for places in repeated for i in places[:-1] for j in (i, i + 1)}
    return [word for i, word in enumerate(words) if i not in dropped]


def combinations(options: Sequence[str], can_sweep: Callable[[str], bool]) -> list[Combination]:
    """Each combination of the repeated options' values. Repeating one that cannot be swept is an error."""
    words = split_words(options)
    places = _places(words)
    values = {name: list(dict.fromkeys(words[i + 1] for i in each)) for name, each in places.items()}
    swept = {name: each for name, each in values.items() if len(each) > 1}
    for name in swept:
        if not can_sweep(name):
            raise InputError(f"--{name} is given as both {' and '.join(swept[name][:2])}. Give it once.")
    if (count := math.prod(map(len, swept.values()))) > MAX_COMBINATIONS:
        raise InputError(f"A sweep is limited to {MAX_COMBINATIONS} combinations, and this one has {count:,}.")
    dropped = {j for name in swept for i in places[name][1:] for j in (i, i + 1)}
    found = []
    for one in product(*swept.values()):
        chosen = dict(zip(swept, one, strict=True))
        at = {places[name][0] + 1: value for name, value in chosen.items()}
        found.append(Combination([at.get(i, word) for i, word in enumerate(words) if i not in dropped], chosen))
    return found
