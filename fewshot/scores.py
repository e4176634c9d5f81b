"""Per-episode scores, gathered from all processes and summarised."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def interval(values: Tensor) -> dict[str, float]:
    """The mean, and the half-width of its 95% interval by the normal approximation."""
    spread = values.std().item() if len(values) > 1 else math.nan
    return {"mean": values.mean().item(), "ci95": 1.96 * spread / math.sqrt(len(values))}


def median(values: Tensor) -> float:
    """The median, with a diverged (NaN) value counted as the worst."""
    ordered = values.nan_to_num(math.inf, math.inf).sort().values
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]).item() / 2


@dataclass
class Scores:
    """Query scores of one evaluation.

    Attributes:
        steps: The adaptation steps that were scored. A method without steps has the single entry 0.
        values: For `loss` and, in classification, `accuracy`: an (episodes, steps) table in episode order.
    """

    steps: list[int]
    values: dict[str, Tensor]

    @classmethod
    def gather(cls, steps: list[int], rows: dict[int, list[list[float]]]) -> "Scores":
        """Join every process's (steps, metrics) rows, which are keyed by episode index."""
        shares: list[Any] = [(steps, rows)]
        if dist.is_available() and dist.is_initialized():
            shares = [None] * dist.get_world_size()
            dist.all_gather_object(shares, (steps, rows))
        rows = {index: row for _, share in shares for index, row in share.items()}
        table = torch.tensor([rows[index] for index in sorted(rows)], dtype=torch.float64)
        names = ("loss", "accuracy")
        return cls(max(steps for steps, _ in shares), dict(zip(names, table.unbind(2), strict=False)))

    def scalars(self) -> dict[str, float]:
        """Means after adapting and, for a method that takes steps, before."""
        scalars = {name: table[:, -1].mean().item() for name, table in self.values.items()}
        if len(self.steps) > 1:
            scalars |= {f"{name}_before": table[:, 0].mean().item() for name, table in self.values.items()}
        return scalars

    def summary(self) -> dict[str, Any]:
        """The measured part of a result file."""
        final = {name: table[:, -1] for name, table in self.values.items()}
        summary: dict[str, Any] = {"episodes": len(final["loss"])}
        summary |= {name: interval(values) for name, values in final.items()}
        summary["loss"]["median"] = median(final["loss"])
        summary["diverged"] = int((~final["loss"].isfinite()).sum())
        summary["curve"] = {"steps": self.steps} | {n: t.mean(0).tolist() for n, t in self.values.items()}
        summary["curve"]["median_loss"] = [median(column) for column in self.values["loss"].T]
        summary["per_episode"] = {name: values.tolist() for name, values in final.items()}
        return summary
