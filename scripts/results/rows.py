"""The rows of the results page, and the published figures that stand beside them."""

from typing import Any, NamedTuple

import yaml

from fewshot import presets
from fewshot.recipes.building import flatten

Size = tuple[int | None, int]
HEAD_ONLY, IMBALANCED = "head-only", "imbalanced"
#: Results of these are of the presets' own episodes. Those of `gp` are under each of `KERNELS`.
FUNCTIONS = {
    "gp": ("dkt", "tnp", "cnp", "maml"),
    "pixels": ("maml", "reptile", "anil", "joint"),
    "completion": ("tnp", "maml", "dkt", "cavia", "cnp"),
}
KERNELS = "rbf", "matern", "periodic"
IMAGES = "cifarfs", "omniglot", "mini-imagenet", "pixels", "completion"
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
    #: The size in the name of a `paper/` preset, such as `5w1s`.
    paper: str | None = None
    #: One of `VARIANTS`, under which its 5-way tests are repeated.
    variant: str | None = None
    #: A class with no training of its own, which is tested on the network of SimpleShot's row.
    head: str | None = None

    @property
    def name(self) -> str:
        return f"{'paper-' if self.paper else ''}{self.data}-{self.method}"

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
        if self.data == "gp":
            found |= {f"{kernel}/{self.file_name(None, 0)}": ["--data.kernel", kernel] for kernel in KERNELS[1:]}
        for ways, shots in self.tests:
            name, options = self.file_name(ways, shots, seed), f"--data.shots {shots} {self.test_options}"
            if ways:
                options += f" --data.ways {ways}"
            if self.head:
                options += f" --model fewshot.{self.head}"
            found[name] = options.split()
            if self.variant and ways == 5 and seed == 0:
                found[f"{self.variant}/{name}"] = [*options.split(), *VARIANTS[self.variant]]
        return found


_ANY_WAYS = ((5, 1), (5, 5), (20, 1), (20, 5))
_REGRESSING = ("maml", "fomaml", "metasgd", "mamlpp", "anil", "reptile", "lstm", "incontext", "joint", "ridge")
_STEPPING = ("maml", "fomaml", "reptile", "lstm")
_EQUAL_TERMS = ("maml", "protonet", "fomaml", "matching", "logistic", "ridge", "anil", "simpleshot")
_SEEDS = {"maml": 3, "protonet": 3}
_CIFAR_VARIANTS = dict.fromkeys((*_STEPPING, "mamlpp"), HEAD_ONLY) | {"simpleshot": IMBALANCED}
_HEADS = {"bdcspn": "BDCSPN", "laplacianshot": "LaplacianShot", "tim": "TIM", "alphatim": "AlphaTIM", "ptmap": "PTMAP"}
_REWARDED = ("navigation-maml", "navigation-joint", "bandit-rl2", "mdp-rl2")
_REWARDED_ONCE = ("navigation-fomaml", "navigation-reptile", "cartpole-maml", "cartpole-joint", "cartpole-rl2")
_SMALL_TEST = "--data.test_episodes 600 --data.queries 5"
ROWS = {
    row.name: row
    for row in (
        *(
            Row("cifarfs", m, bfloat16=False, seeds=_SEEDS.get(m, 1), variant=_CIFAR_VARIANTS.get(m))
            for m in _EQUAL_TERMS
        ),
        Row("cifarfs", "finetune", bfloat16=False, head="Finetune"),
        *(Row("cifarfs", method, bfloat16=False, variant=IMBALANCED, head=head) for method, head in _HEADS.items()),
        Row("omniglot", "maml", _ANY_WAYS[:3], variant=HEAD_ONLY),
        *(Row("omniglot", m, _ANY_WAYS[:3], variant=HEAD_ONLY, test_options=_SMALL_TEST) for m in _STEPPING[1:]),
        Row("omniglot", "boil"),
        Row("omniglot", "joint", bfloat16=False),
        *(Row("omniglot", method, _ANY_WAYS) for method in ("protonet", "matching", "baselinepp")),
        *(Row("omniglot", method, bfloat16=False) for method in ("simpleshot", "ridge", "logistic", "incontext")),
        *(Row("omniglot", method, ((5, 1),), bfloat16=False, paper="5w1s") for method in ("maml", "reptile")),
        Row("mini-imagenet", "simpleshot"),
        *(Row("subspace", m, bfloat16=False) for m in ("maml", "protonet", "matching", "ridge", "logistic")),
        *(Row("sinusoid", method, ((None, 10),), bfloat16=False, seeds=5) for method in _REGRESSING),
        *(Row(data, m, tests=(), bfloat16=False) for data, methods in FUNCTIONS.items() for m in methods),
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
    "omniglot-reptile": Published(_sizes(95.39, 98.90, 88.14)),
    "mini-imagenet-simpleshot": Published(_sizes(49.69, 66.92)),
    "cifarfs-maml": Published(_sizes(58.9, 71.5), True),
    "cifarfs-protonet": Published(_sizes(55.5, 72.0)),
    "cifarfs-ridge": Published(_sizes(60.0, 76.1)),
}
