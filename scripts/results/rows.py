"""The rows of the results page, and the published figures that stand beside them."""

from typing import Any, NamedTuple

import yaml

from fewshot import presets
from fewshot.recipes.building import flatten

Size = tuple[int | None, int]
HEAD_ONLY, IMBALANCED = "head-only", "imbalanced"
VARIANTS = {HEAD_ONLY: ["--model.adapted", "[head.*]"], IMBALANCED: ["--data.query_imbalance", "2"]}


class Published(NamedTuple):
    """Accuracies in percent by (ways, shots). `None` is for what the sources do not say."""

    accuracy: dict[Size, float]
    transductive: bool | None = False


class Row(NamedTuple):
    data: str
    method: str
    #: With none, it is tested as its preset says.
    tests: tuple[Size, ...] = ((5, 1), (5, 5))
    bfloat16: bool = True
    seeds: int = 1
    #: What it changes in its preset.
    options: str = ""
    #: A smaller test, for a method that is slow to adapt.
    test_options: str = ""
    #: Whether it is tested in the precision that it trained in, to save time, rather than in float32.
    quick_test: bool = False
    #: The size in the name of a `paper/` preset, such as `5w1s`.
    paper: str | None = None
    #: One of `VARIANTS`, under which its 5-way tests are repeated.
    variant: str | None = None
    #: A class with no training of its own, which is tested on the network of SimpleShot's row.
    head: str | None = None

    @property
    def name(self) -> str:
        return f"{'paper-' * bool(self.paper)}{self.data}-{self.method}"

    @property
    def preset(self) -> str:
        if self.head:
            return f"{self.data}-simpleshot"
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
        if not shots:
            return f"{self.name}-seed{seed}.json"
        return f"{self.name}-{f'{ways}w' if ways else ''}{shots}s{f'-seed{seed}' if self.seeds > 1 else ''}.json"

    def evaluations(self, seed: int = 0) -> dict[str, list[str]]:
        """The options of each of its tests, by the name of the result."""
        found: dict[str, list[str]] = {} if self.tests else {self.file_name(None, 0, seed): []}
        for ways, shots in self.tests:
            size = f"--data.ways {ways} " * bool(ways) + f"--data.shots {shots} {self.test_options}"
            name, options = self.file_name(ways, shots, seed), size + f" --model fewshot.{self.head}" * bool(self.head)
            options += " --trainer.precision bf16-mixed" * (self.bfloat16 and self.quick_test)
            found[name] = options.split()
            if self.variant and ways == 5:
                found[f"{self.variant}/{name}"] = [*options.split(), *VARIANTS[self.variant]]
        return found


_ANY_WAYS = ((5, 1), (5, 5), (20, 1), (20, 5))
_REGRESSING = ("maml", "fomaml", "metasgd", "mamlpp", "anil", "reptile", "lstm", "incontext", "joint", "ridge")
_STEPPING = ("maml", "fomaml", "reptile", "lstm", "metasgd", "mamlpp", "metacurvature", "imaml", "protomaml")
_EMBEDDING = ("metabaseline", "feat", "relation", "baselinepp")
_HEADS = {"bdcspn": "BDCSPN", "laplacianshot": "LaplacianShot", "tim": "TIM", "alphatim": "AlphaTIM", "ptmap": "PTMAP"}
_REWARDED = ("navigation-maml", "navigation-joint", "bandit-rl2", "mdp-rl2")
_REWARDED_ONCE = ("navigation-fomaml", "navigation-reptile", "cartpole-maml", "cartpole-joint", "cartpole-rl2")
_SMALL_TEST = "--data.test_episodes 600 --data.queries 5"
ROWS = {
    row.name: row
    for row in (
        Row("cifarfs", "maml", bfloat16=False, variant=HEAD_ONLY),
        Row("cifarfs", "protonet", bfloat16=False),
        *(
            Row("omniglot", m, _ANY_WAYS[:3], variant=HEAD_ONLY, test_options=_SMALL_TEST * (m in _STEPPING[1:4]))
            for m in _STEPPING
        ),
        Row("omniglot", "anil", _ANY_WAYS[:3]),
        Row("omniglot", "boil"),
        Row("omniglot", "joint", bfloat16=False),
        *(Row("omniglot", method, _ANY_WAYS) for method in ("protonet", "matching", *_EMBEDDING)),
        *(Row("omniglot", method, bfloat16=False) for method in ("simpleshot", "ridge", "logistic", "incontext")),
        *(Row("omniglot", method, ((5, 1),), bfloat16=False, paper="5w1s") for method in ("maml", "reptile")),
        *(Row("mini-imagenet", method, variant=HEAD_ONLY, quick_test=True) for method in _STEPPING),
        *(Row("mini-imagenet", method, quick_test=True) for method in ("anil", "boil", "joint")),
        *(Row("mini-imagenet", method) for method in ("protonet", "matching", *_EMBEDDING)),
        Row("mini-imagenet", "simpleshot", variant=IMBALANCED),
        *(Row("mini-imagenet", method) for method in ("ridge", "logistic", "incontext")),
        *(Row("mini-imagenet", method, variant=IMBALANCED, head=head) for method, head in _HEADS.items()),
        *(Row("subspace", m, bfloat16=False) for m in ("maml", "protonet", "matching", "ridge", "logistic")),
        *(Row("sinusoid", method, ((None, 10),), bfloat16=False, seeds=5) for method in _REGRESSING),
        *(Row(*name.split("-"), tests=(), bfloat16=False, seeds=3) for name in _REWARDED),
        *(Row(*name.split("-"), tests=(), bfloat16=False) for name in _REWARDED_ONCE),
    )
}


def _sizes(*accuracies: float) -> dict[Size, float]:
    return dict(zip(_ANY_WAYS, accuracies, strict=False))


PUBLISHED = {
    "omniglot-protonet": Published(_sizes(98.8, 99.7, 96.0, 98.9)),
    "omniglot-matching": Published(_sizes(98.1, 98.9, 93.8, 98.5), None),
    "omniglot-maml": Published(_sizes(98.7, 99.9, 95.8), True),
    "omniglot-fomaml": Published(_sizes(98.3, 99.2, 89.4), True),
    "omniglot-metasgd": Published(_sizes(99.53, 99.93), None),
    "omniglot-mamlpp": Published(_sizes(99.47, 99.93), True),
    "omniglot-reptile": Published(_sizes(95.39, 98.90, 88.14)),
    "mini-imagenet-maml": Published(_sizes(48.70, 63.11), True),
    "mini-imagenet-fomaml": Published(_sizes(48.07, 63.15), True),
    "mini-imagenet-reptile": Published(_sizes(47.07, 62.74)),
    "mini-imagenet-lstm": Published(_sizes(43.44, 60.60)),
    "mini-imagenet-metasgd": Published(_sizes(50.47, 64.03), None),
    "mini-imagenet-mamlpp": Published(_sizes(52.15, 68.32), True),
    "mini-imagenet-metacurvature": Published(_sizes(55.7, 70.3), None),
    "mini-imagenet-imaml": Published(_sizes(49.3), None),
    "mini-imagenet-anil": Published(_sizes(46.7, 61.5), None),
    "mini-imagenet-boil": Published(_sizes(49.6, 66.5), None),
    "mini-imagenet-protonet": Published(_sizes(52.6, 71.3)),
    "mini-imagenet-matching": Published(_sizes(43.56, 55.31)),
    "mini-imagenet-feat": Published(_sizes(55.15, 71.61)),
    "mini-imagenet-relation": Published(_sizes(50.44, 65.32), None),
    "mini-imagenet-baselinepp": Published(_sizes(48.24, 66.43)),
    "mini-imagenet-simpleshot": Published(_sizes(49.69, 66.92)),
    "mini-imagenet-ridge": Published(_sizes(51.5, 68.8)),
}
