"""Per-episode scores, gathered from all processes and summarised."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from scipy.special import stdtrit
from torch import Tensor

#: Starts the name of a sum that a pooled metric is made from.
STATISTIC = "statistic/"


def interval(values: Tensor) -> dict[str, float]:
    """The mean, and the half-width of its 95% interval by Student's t.

    Examples:
        >>> fewshot.interval(torch.tensor([1.0, 2.0, 3.0]))["mean"]
        2.0

    Args:
        values: (episodes,) scores.
    """
    spread = values.std().item() * float(stdtrit(len(values) - 1, 0.975)) if len(values) > 1 else math.nan
    return {"mean": values.mean().item(), "ci95": spread / math.sqrt(len(values))}


def median(values: Tensor) -> float:
    """The median, with a diverged (NaN) value counted as the worst."""
    ordered = values.nan_to_num(math.inf, math.inf).sort().values
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]).item() / 2


@dataclass
class Scores:
    """Query scores of one evaluation.

    Examples:
        >>> fewshot.Scores([0, 1], {"loss": torch.tensor([[4.0, 1.0], [2.0, 1.0]])}, 2).scalars()
        {'loss': 1.0, 'loss_before': 3.0}

    Attributes:
        steps: The adaptation steps that were scored. A method without steps has the single entry 0.
        values: For `loss` and each other metric, by name: an (episodes, steps) table in episode order.
        curve_episodes: How many of the first episodes were scored at every one of `steps`. The others were scored
            only at the last, and have NaN for the rest.
    """

    steps: list[int]
    values: dict[str, Tensor]
    curve_episodes: int

    @classmethod
    def gather(cls, steps: list[int], rows: dict[int, dict[str, list[float]]]) -> "Scores":
        """Join every process's curves of each metric, which are keyed by episode index. A curve may be only its end."""
        shares: list[Any] = [(steps, rows)]
        if dist.is_available() and dist.is_initialized():
            shares = [None] * dist.get_world_size()
            dist.all_gather_object(shares, (steps, rows))
        rows = {index: row for _, share in shares for index, row in share.items()}
        ordered = [rows[index] for index in sorted(rows)]
        steps = max((steps for steps, _ in shares), key=len)
        values = {}
        for name in ordered[0]:
            curves = [torch.tensor(row[name], dtype=torch.float64) for row in ordered]
            values[name] = curves[0].new_full((len(curves), *curves[0].shape), math.nan)
            for episode, curve in enumerate(curves):
                values[name][episode, -len(curve) :] = curve
        return cls(steps, values, sum(len(row["loss"]) == len(steps) for row in ordered))

    @property
    def curves(self) -> dict[str, Tensor]:
        """`values`, for the episodes that were scored at every step."""
        return {name: table[: self.curve_episodes] for name, table in self.values.items()}

    def pooled(self, metrics_of: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> "Scores":
        """These scores with the pooled metrics in place of their statistics.

        Each episode gets its jackknife pseudo-value, shifted so that their mean is the pooled score. Intervals and
        paired differences then hold for it as for any other metric.
        """
        sums = {name.removeprefix(STATISTIC): x for name, x in self.values.items() if name.startswith(STATISTIC)}
        values = {name: x for name, x in self.values.items() if not name.startswith(STATISTIC)}
        for step in range(len(self.steps) if sums else 0):
            count = len(values["loss"]) if step == len(self.steps) - 1 else self.curve_episodes
            totals = {name: x[:count, step].sum(0) for name, x in sums.items()}
            rests = [metrics_of({name: totals[name] - x[i, step] for name, x in sums.items()}) for i in range(count)]
            for name, score in metrics_of(totals).items():
                left_out = torch.tensor([float(rest[name]) for rest in rests], dtype=torch.float64)
                # Where the score has no value without some episode, the others alone give its interval.
                pseudo = ((count - 1) * (left_out.nanmean() - left_out)).nan_to_num()
                values.setdefault(name, torch.full_like(values["loss"], math.nan))
                values[name][:count, step] = float(score) + pseudo
        return Scores(self.steps, values, self.curve_episodes)

    def scalars(self) -> dict[str, float]:
        """Means after adapting and, for a method that takes steps, before."""
        scalars = {name: table[:, -1].mean().item() for name, table in self.values.items()}
        if len(self.steps) > 1:
            scalars |= {f"{name}_before": table[:, 0].mean().item() for name, table in self.curves.items()}
        return scalars

    def summary(self) -> dict[str, Any]:
        """The measured part of a result file."""
        final = {name: table[:, -1] for name, table in self.values.items()}
        scores = {name: interval(values) for name, values in final.items()}
        scores["loss"]["median"] = median(final["loss"])
        curve = {"steps": self.steps, "episodes": self.curve_episodes}
        curve |= {name: table.mean(0).tolist() for name, table in self.curves.items()}
        curve["median_loss"] = [median(column) for column in self.curves["loss"].T]
        return {
            "episodes": len(final["loss"]),
            "scores": scores,
            "diverged": int((~torch.stack(list(final.values())).isfinite()).any(0).sum()),
            "curve": curve,
            "per_episode": {name: values.tolist() for name, values in final.items()},
        }
