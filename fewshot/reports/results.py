"""The result of one evaluation, and its file."""

import dataclasses
import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from datamodules import InputError, Split
from fewshot.adaptation.objectives import Direction
from fewshot.interfaces.metrics import STANDARD, UNCHECKED
from fewshot.reports.result_formats import RESULT_FORMAT, upgraded

_FRACTIONS = {"accuracy", "f1", "miou", "coverage"}
_WITH_THEIR_OWN_HEAD = {"ProtoMAML", "UnicornMAML"}


@dataclass(frozen=True)
class Metric:
    """Which way is better, if that is known, and `standard` or else what defines the metric."""

    better: Direction | None
    definition: str


@dataclass(frozen=True)
class ScoredObjective:
    name: str
    monitor: str
    metrics: dict[str, Metric]


@dataclass(frozen=True)
class ScoredData:
    """The DataModule's name, the end of a user's own path, and the scored split's fingerprint and classes."""

    name: str
    source: str | None
    fingerprint: str
    eval_seed: int
    classes: int | None = None


@dataclass(frozen=True)
class ScoredCheckpoint:
    choice: str
    step: int
    sha256: str


@dataclass(frozen=True)
class Training:
    """How the weights were trained. The cost is the whole run's, past its best checkpoint."""

    settings: dict[str, Any]
    steps: int
    plan: Any
    pretraining: dict[str, Any] | None
    finished: bool
    fingerprint: str | None
    seconds: float
    hardware: str
    validations: list[dict[str, float]]


@dataclass(frozen=True)
class Result:
    """What was scored, on which episodes, and its scores. docs/runs.md describes each field.

    In the file, each entry of `scores` stands at the top level, under its metric's name.
    """

    method: str
    network_of: str | None
    preset: str | None
    seed: int | None
    split: Split
    ways: int | list[int] | None
    shots: int | list[int] | None
    queries: int | None
    sampling: str
    query_imbalance: float | None
    transductive: bool
    objective: ScoredObjective
    episodes: int
    scores: dict[str, dict[str, float]]
    diverged: int
    curve: dict[str, Any]
    per_episode: dict[str, list[float]]
    data: ScoredData
    model: dict[str, Any]
    changes: dict[str, Any]
    versions: dict[str, str]
    training: Training
    checkpoint: ScoredCheckpoint
    shot_unit: str = "shot"
    #: Whether the queries are the support examples, so that the score is of a fit and not of generalisation.
    queries_are_support: bool = False

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        """From the fields of a file of the present format."""
        objective = fields["objective"]
        metrics = {name: Metric(**metric) for name, metric in objective["metrics"].items()}
        parts: dict[str, Any] = {
            "objective": ScoredObjective(objective["name"], objective["monitor"], metrics),
            "scores": {name: fields[name] for name in metrics},
            "data": ScoredData(**fields["data"]),
            "training": Training(**fields["training"]),
            "checkpoint": ScoredCheckpoint(**fields["checkpoint"]),
        }
        return cls(**{part.name: fields[part.name] for part in dataclasses.fields(cls) if part.name in fields} | parts)

    def as_dict(self) -> dict[str, Any]:
        """The fields of its file."""
        fields: dict[str, Any] = {"format": RESULT_FORMAT}
        for name, value in dataclasses.asdict(self).items():
            fields |= value if name == "scores" else {name: value}
        return fields

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            version = int(fields["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged or not a result file. Run `fewshot test` again.") from error
        if version > RESULT_FORMAT:
            raise InputError(f"{path} has format {version}, which needs a newer fewshot. Upgrade the package.")
        try:
            return cls.of(upgraded(fields))
        except KeyError as error:
            raise InputError(f"{path} is damaged: it lacks {error}. Run `fewshot test` again.") from error
        except TypeError as error:
            raise InputError(f"{path} is damaged: {error}. Run `fewshot test` again.") from error

    def to_bytes(self) -> bytes:
        """Its file, with one field to a line, which keeps it short enough to read."""
        lines = (f"  {json.dumps(key)}: {json.dumps(_finite(value))}" for key, value in self.as_dict().items())
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()

    @property
    def method_name(self) -> str:
        """Such as `MAML`, `MAML with a cosine head`, or `TIM on SimpleShot`, whose network it was tested on."""
        name = self.method
        if self.model.get("init_args", {}).get("any_ways") and name not in _WITH_THEIR_OWN_HEAD:
            name += " with a cosine head"
        if (kernels := self.model.get("init_args", {}).get("kernels", 1)) != 1 and name == "DeepKernelGP":
            name += f" with {kernels} kernels"
        return f"{name} on {self.network_of}" if self.network_of else name

    @property
    def task_name(self) -> str:
        """Such as `5-way 1-shot`, or `5–20-way 1–10-shot, imbalanced (2)`."""
        sizes = ((self.ways, "way"), (self.shots, self.shot_unit))
        words = (f"{'–'.join(map(str, n)) if isinstance(n, list) else n}-{unit}" for n, unit in sizes if n)
        name = " ".join(words) or "Meta-Dataset episodes"
        if self.query_imbalance:
            name += f", imbalanced ({self.query_imbalance:g})"
        return f"{name}, scored on the support set" if self.queries_are_support else name

    @property
    def curve_episodes(self) -> int:
        """How many of the first episodes were scored before and while adapting, and not only after."""
        return self.curve.get("episodes", self.episodes)

    def in_percent(self, metric: str) -> bool:
        return metric in _FRACTIONS and self.objective.metrics[metric].definition == STANDARD

    def before_adapting(self, metric: str) -> float | None:
        """The mean score before the first step. RL²'s curve is a running total, which has no such point."""
        is_total = self.objective.name == "reinforcement" and self.objective.metrics[metric].definition != STANDARD
        return self.curve[metric][0] if len(self.curve["steps"]) > 1 and not is_total else None

    def with_mse(self) -> Self:
        """With the standard regression loss named `mse` too, as a method with another loss would report it."""
        metrics = self.objective.metrics
        if self.objective.name != "regression" or metrics["loss"].definition != STANDARD or "mse" in metrics:
            return self
        metrics = metrics | {"mse": Metric("min", f"the loss, {UNCHECKED}")}
        return dataclasses.replace(
            self,
            objective=dataclasses.replace(self.objective, metrics=metrics),
            scores=self.scores | {"mse": self.scores["loss"]},
            per_episode=self.per_episode | {"mse": self.per_episode["loss"]},
            curve=self.curve | {"mse": self.curve["loss"]},
        )


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
