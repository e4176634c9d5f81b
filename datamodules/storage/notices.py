"""Finding and removing passages that texts of every class carry, such as a legal notice or a signature."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

_SENTENCE_END = re.compile(r"(?<=[.!?。！？])\s+|\s*\n\s*")
# Anything shorter takes little of the model's attention, and may be part of what the text says.
_SHORTEST = 80


@dataclass(frozen=True)
class Notices:
    """Sentences that most texts of every class have, and whatever else they all start or end with."""

    sentences: list[str] = field(default_factory=list)
    start: str = ""
    end: str = ""

    @classmethod
    def find(cls, texts: Sequence[str], labels: Sequence[object]) -> "Notices":
        counts: dict[object, Counter[str]] = defaultdict(Counter)
        for text, label in zip(texts, labels, strict=True):
            counts[label].update(set(_SENTENCE_END.split(text)))
        sizes = Counter(labels)
        if len(sizes) < 2:
            return cls()
        shared = set.intersection(*({x for x, n in counts[label].items() if 2 * n > sizes[label]} for label in sizes))
        length = sum(len(x) for x in _SENTENCE_END.split(max(texts, key=len)) if x in shared)
        found = cls(sorted(shared) if max(length, sum(map(len, shared))) >= _SHORTEST else [])
        rest = list(map(found.removed, texts))
        start, end = (_shared_start(side) for side in (rest, [text[::-1] for text in rest]))
        return cls(found.sentences, start, end[::-1])

    @cached_property
    def _known(self) -> set[str]:
        return set(self.sentences)

    def removed(self, text: str) -> str:
        """The text without the notices, unless it has nothing else."""
        rest = " ".join(x for x in _SENTENCE_END.split(text) if x not in self._known) if self.sentences else text
        return rest.removeprefix(self.start).removesuffix(self.end).strip() or text


def _shared_start(texts: list[str]) -> str:
    start = os.path.commonprefix(texts)  # noqa: RUF071
    start = start[: start.rfind(" ") + 1] or start  # Whole words, in a script that has spaces.
    return start if len(start) >= _SHORTEST else ""
