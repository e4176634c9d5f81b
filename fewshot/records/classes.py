"""What a learner's weights were trained on, and the check that an evaluation shares no class with it."""

import os
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from datamodules import ClassTasks, InputError, Split, TaskStream
from datamodules.sampling.classes import GroupTasks
from datamodules.storage.digests import digest_of
from datamodules.storage.items import Ids
from datamodules.storage.names import composed
from fewshot.records import likeness

# A class is known by a few of its examples. Fewer than three could match by chance, in a table of few values.
_SAMPLED, _FEWEST = 7, 3


@dataclass
class TrainingClasses:
    """Training classes, by name and by content, so that neither an edit nor a new name hides one.

    Attributes:
        names: Class names, under digests of their source: its contents, and its place, which outlasts an edit.
        examples: For each class, the checksums of a few examples, as one string.
        looks: For each class of images, the perceptual signatures of a few, likewise.
        validated: The same as `examples`, with `validated_looks`, for the classes that chose a checkpoint which the
            weights started from.
    """

    names: dict[str, list[str]] = field(default_factory=dict)
    examples: list[str] = field(default_factory=list)
    looks: list[str] = field(default_factory=list)
    validated: list[str] = field(default_factory=list)
    validated_looks: list[str] = field(default_factory=list)

    def add(self, other: "TrainingClasses") -> None:
        for source, names in other.names.items():
            self.names[source] = sorted({*names, *self.names.get(source, ())})
        for name in ("examples", "looks", "validated", "validated_looks"):
            setattr(self, name, sorted({*getattr(self, name), *getattr(other, name)}))

    @classmethod
    def of(cls, data: TaskStream, split: Split = "train") -> "TrainingClasses":
        if not isinstance(tasks := data.tasks(split), ClassTasks):
            return cls()
        samples = [
            np.unique(rows[np.linspace(0, len(rows) - 1, _SAMPLED, dtype=int)]) for rows in tasks.classes.values()
        ]
        own = _distinctive([set(tasks.items.checksums(rows) or ()) for rows in samples])
        examples = [" ".join(f"{x:x}" for x in sorted(sums)) for sums in own if len(sums) >= _FEWEST]
        if isinstance(tasks, GroupTasks) and _share_rows(tasks):
            examples = []
        return cls({source: list(tasks.classes) for source in _sources(data, tasks)}, examples, _looks(tasks, samples))

    def named(self, name: str) -> bool:
        """Whether a training class of any source had this name."""
        return any(composed(name) in map(composed, names) for names in self.names.values())

    def by_content(self, tasks: ClassTasks) -> set[str]:
        """The classes that hold most of what is known of a training class, exactly or to the eye."""
        return self._by_checksums(tasks) | self._by_looks(tasks)

    def _by_looks(self, tasks: ClassTasks) -> set[str]:
        if not (self.looks and tasks.classes and likeness.has_pixels(tasks.items)):
            return set()
        names, known = list(tasks.classes), list(map(likeness.from_text, self.looks))
        holders = np.repeat(range(len(names)), list(map(len, tasks.classes.values())))
        present = likeness.signatures(tasks.items, np.concatenate(list(tasks.classes.values())))
        ours, theirs = likeness.pairs_above(likeness.SAME, np.concatenate(known), present)
        owners = np.repeat(range(len(known)), list(map(len, known)))
        votes = Counter((owners[sample], holder) for sample, holder in set(zip(ours, holders[theirs], strict=True)))
        return {names[holder] for (owner, holder), count in votes.items() if 2 * count > len(known[owner])}

    def _by_checksums(self, tasks: ClassTasks) -> set[str]:
        if not self.examples:
            return set()
        own = _distinctive([set(tasks.items.checksums(rows) or ()) for rows in tasks.classes.values()])
        holder = {checksum: name for name, sums in zip(tasks.classes, own, strict=True) for checksum in sums}
        found = set()
        for sums in map(str.split, self.examples):
            votes = Counter(holder.get(int(checksum, 16)) for checksum in sums)
            found |= {name for name, count in votes.items() if name is not None and 2 * count > len(sums)}
        return found

    def refuse(self, data: TaskStream, split: Split) -> None:
        """Another split of a source, or an edit to it, can put training classes among the evaluation ones."""
        if not isinstance(tasks := data.tasks(split), ClassTasks):
            return
        known = {composed(name) for source in _sources(data, tasks) for name in self.names.get(source, ())}
        if seen := self.by_content(tasks) | {name for name in tasks.classes if composed(name) in known}:
            raise LeakError(
                f"The weights were trained on {len(seen)} of these {len(tasks.classes)} {split} classes, such as "
                f"{min(seen)!r}, so a score would leak. Keep the classes, their names and the split that they were "
                "trained with."
            )
        known = {composed(name) for names in self.names.values() for name in names}
        if alike := {name for name in tasks.classes if composed(name) in known}:
            warnings.warn(
                f"{len(alike)} of these {split} classes, such as {min(alike)!r}, are named like training classes of "
                "another source. If they are the same classes, the score leaks.",
                stacklevel=2,
            )


class LeakError(InputError):
    """An evaluation would include training classes."""


def _sources(data: TaskStream, tasks: ClassTasks) -> list[str]:
    root = getattr(data, "root", None)
    return [source for source in (tasks.digest, root and digest_of(os.fsencode(Path(root).resolve()))) if source]


def _looks(tasks: ClassTasks, samples: list[Ids]) -> list[str]:
    """Less the images that resemble another class's, as all do that a fixed camera takes of one scene."""
    if not (samples and likeness.has_pixels(tasks.items)):
        return []
    signatures = likeness.signatures(tasks.items, np.concatenate(samples))
    owners = np.repeat(range(len(samples)), list(map(len, samples)))
    first, second = likeness.pairs_above(likeness.ALIKE, signatures, signatures)
    owners[first[owners[first] != owners[second]]] = -1
    own = (signatures[owners == owner] for owner in range(len(samples)))
    return [part.tobytes().hex() for part in own if len(part) >= _FEWEST]


def _share_rows(tasks: GroupTasks) -> bool:
    """Whether groups often have equal rows, as answers to one questionnaire do. Equal rows then show no leak."""
    groups = [set(tasks.items.checksums(rows) or ()) for rows in tasks.classes.values()]
    return sum(map(len, _distinctive(groups))) < 0.9 * sum(map(len, groups))


def _distinctive(classes: list[set[int]]) -> list[set[int]]:
    """Each class's checksums, less those that another class has too."""
    counts = Counter(checksum for sums in classes for checksum in sums)
    return [{checksum for checksum in sums if counts[checksum] == 1} for sums in classes]
