"""Dividing a user's classes, or tasks, among the splits."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from datamodules.errors import InputError, require_at_least
from datamodules.sampling.episode import Split
from datamodules.storage.digests import digest_of


@dataclass(frozen=True)
class Splitter:
    """Orders names by a seeded hash, so neither the training seed nor the files' order has a say.

    By default, validation and test each get a fifth of the names, or five if a third is enough for that.

    Attributes:
        all_but: If set, there is no split: the names are new to a trained learner, and all but these are scored.
    """

    seed: int = 0
    val: int | None = None
    test: int | None = None
    all_but: Callable[[str], bool] | None = None

    def __post_init__(self) -> None:
        require_at_least(0, val_classes=self.val, test_classes=self.test)

    def __call__(self, names: Collection[str], split: Split) -> list[str]:
        if self.all_but:
            return sorted(name for name in names if not self.all_but(name))
        share = max(len(names) // 5, min(5, len(names) // 3))
        val, test = (share if count is None else count for count in (self.val, self.test))
        if val + test >= len(names):
            raise InputError(
                f"Holding out {val} and {test} of {len(names)} classes leaves none to train on. Lower "
                "--data.val_classes, --data.test_classes or, for a table, --data.min_rows."
            )
        order = sorted(names, key=lambda name: digest_of(ascii((self.seed, name)).encode()))
        parts = {"test": order[:test], "val": order[test : test + val], "train": order[test + val :]}
        return sorted(parts[split])
