"""The outer optimiser and its learning-rate schedule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from datamodules import InputError
from datamodules.errors import require_at_least, require_one_of
from fewshot.muon import Muon

OptimizerName = Literal["adam", "muon", "sgd"]
Schedule = Literal["constant", "linear", "cosine", "halving"]


@dataclass(frozen=True)
class OuterLoop:
    """The rate is a function of the step and `max_steps` alone, so there is no scheduler state."""

    optimizer: OptimizerName
    lr: float
    weight_decay: float
    schedule: Schedule
    warmup: float
    halve_every: int

    def __post_init__(self) -> None:
        require_one_of(("adam", "muon", "sgd"), optimizer=self.optimizer)
        require_one_of(("constant", "linear", "cosine", "halving"), schedule=self.schedule)
        require_at_least(0, lr=self.lr, weight_decay=self.weight_decay, warmup=self.warmup)
        require_at_least(1, halve_every=self.halve_every)
        if self.warmup >= 1:
            raise InputError(f"warmup is a fraction of the run and must be under 1, but is {self.warmup}.")

    def build(self, weights: Sequence[Tensor], decayed: Sequence[Tensor] = ()) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [{"params": weights, "weight_decay": 0.0}]
        if self.weight_decay:
            chosen = set(map(id, decayed))
            groups = [
                {"params": [w for w in weights if id(w) in chosen], "weight_decay": self.weight_decay},
                {"params": [w for w in weights if id(w) not in chosen], "weight_decay": 0.0},
            ]
        if self.optimizer == "sgd":
            return torch.optim.SGD(groups, self.lr)
        if self.optimizer == "muon":
            return Muon(groups, (w for w in decayed if w.ndim == 4), lr=self.lr)
        return torch.optim.AdamW(groups, self.lr, fused=True)

    def rate(self, step: int, steps: float) -> float:
        """The learning rate of step `step`, counted from 0, in a run of `steps`."""
        warm = self.warmup * steps if self.warmup else 0
        if step < warm:
            return self.lr * min(1, (step + 1) / warm)
        progress = (step - warm) / (steps - warm)
        factors = {
            "constant": 1.0,
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "halving": 0.5 ** (step // self.halve_every),
        }
        return self.lr * factors[self.schedule]
