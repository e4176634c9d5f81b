"""The rows of the results table, and the published figures that stand beside them."""

from typing import Any, NamedTuple

import yaml

from fewshot import presets
from fewshot.recipes.building import flatten

Size = tuple[int | None, int]


class Published(NamedTuple):
    """Accuracies in percent by (ways, shots). `None` is for what the sources do not say."""

    accuracy: dict[Size, float]
    transductive: bool | None
    steps: str | None = None


class Row(NamedTuple):
    data: str
    method: str
    tests: tuple[Size, ...] = ((5, 1), (5, 5))
    bfloat16: bool = False
    seeds: int = 1
    #: The row whose backbone this one starts from, and what it then changes in its preset.
    start_from: str | None = None
    options: str = ""
    #: A smaller test, for a method that is slow to adapt.
    test_options: str = ""
    #: The size in the name of a `paper/` preset, such as `5w1s`.
    paper: str | None = None
    #: Whether it is also tested with only its head adapting.
    head_only: bool = False

    @property
    def name(self) -> str:
        return f"{'paper-' * bool(self.paper)}{self.data}-{self.method}"

    @property
    def preset(self) -> str:
        return f"paper/{self.data}-{self.method}-{self.paper}" if self.paper else self.name

    def fit_options(self) -> list[str]:
        precision = ["--trainer.precision", "bf16-mixed"] if self.bfloat16 else []
        return ["--preset", self.preset, *precision, *self.options.split()]

    def settings(self) -> dict[str, Any]:
        """What the preset and the row's options set, by dotted name."""
        words = self.options.split()
        own = {key.removeprefix("--"): yaml.safe_load(x) for key, x in zip(words[::2], words[1::2], strict=True)}
        return flatten(presets.settings(self.preset)) | own

    def file_name(self, ways: int | None, shots: int, seed: int = 0) -> str:
        return f"{self.name}-{f'{ways}w' if ways else ''}{shots}s{f'-seed{seed}' if self.seeds > 1 else ''}.json"


_ANY_WAYS = ((5, 1), (5, 5), (20, 1), (20, 5))
_REGRESSING = ("maml", "fomaml", "metasgd", "mamlpp", "anil", "reptile", "lstm", "incontext", "joint", "ridge")
_FIXED_HEAD = ("metasgd", "mamlpp", "anil", "incontext", "joint")
HEAD_ONLY = "head-only"
_FINE_TUNE = "--data.crop_size 48 --model.network.window 3 --model.lr 0.001 --trainer.max_steps 250"
_FINE_TUNE += " --model.keep_statistics false"
_SMALL_TEST = "--data.test_episodes 600 --data.queries 5"
ROWS = {
    row.name: row
    for row in (
        *(Row("omniglot", method, _ANY_WAYS, bfloat16=True) for method in ("protonet", "matching")),
        *(Row("omniglot", method) for method in ("ridge", "logistic", "simpleshot")),
        Row("omniglot", "maml", _ANY_WAYS[:3], bfloat16=True, head_only=True),
        *(
            Row("omniglot", method, _ANY_WAYS[:3], bfloat16=True, test_options=_SMALL_TEST, head_only=True)
            for method in ("fomaml", "reptile", "lstm")
        ),
        *(Row("omniglot", method) for method in _FIXED_HEAD),
        Row("omniglot", "maml", ((5, 1),), paper="5w1s"),
        *(Row("mini-imagenet", method) for method in ("simpleshot", "protonet")),
        *(Row("mini-imagenet", method, test_options=_SMALL_TEST) for method in ("maml", "reptile", "lstm")),
        Row("mini-imagenet", "matching", start_from="mini-imagenet-simpleshot", options=_FINE_TUNE),
        *(Row("sinusoid", method, ((None, 10),), seeds=5) for method in _REGRESSING),
    )
}


def _sizes(*accuracies: float) -> dict[Size, float]:
    return dict(zip(_ANY_WAYS, accuracies, strict=False))


PUBLISHED = {
    "omniglot-protonet": Published(_sizes(98.8, 99.7, 96.0, 98.9), False, "early stopping"),
    "omniglot-matching": Published(_sizes(98.1, 98.9, 93.8, 98.5), None),
    "omniglot-maml": Published(_sizes(98.7, 99.9, 95.8), True, "60,000"),
    "omniglot-fomaml": Published(_sizes(98.3, 99.2, 89.4), True, "60,000"),
    "omniglot-metasgd": Published(_sizes(99.53, 99.93), None),
    "omniglot-mamlpp": Published(_sizes(99.47, 99.93), True, "50,000"),
    "omniglot-reptile": Published(_sizes(95.39, 98.90, 88.14), False, "100,000"),
    "mini-imagenet-simpleshot": Published(_sizes(49.69, 66.92), False, "13,500 of 256 images"),
    "mini-imagenet-protonet": Published(_sizes(49.42, 68.20), False),
    "mini-imagenet-matching": Published(_sizes(43.56, 55.31), False, "75,000"),
    "mini-imagenet-maml": Published(_sizes(48.70, 63.11), True, "60,000"),
    "mini-imagenet-reptile": Published(_sizes(47.07, 62.74), False, "100,000"),
    "mini-imagenet-lstm": Published(_sizes(43.44, 60.60), False, "75,000"),
}
