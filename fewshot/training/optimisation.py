"""The outer optimiser and its learning-rate schedule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from datamodules import InputError
from datamodules.errors import require_at_least
from datamodules.stream import STEPS_PER_EPOCH
from fewshot.recipes.building import construct, resolve
from fewshot.recipes.recording import constructor_parameters
from fewshot.training.muon import Muon

#: A built-in name, a class path, a `class_path` with its `init_args`, or a function that builds one.
Choice = str | dict[str, Any] | Callable[..., Any]
_OPTIMIZERS = ("adam", "muon", "muon-all", "sgd")
# Layers with fewer inputs or outputs, such as the first and the last, do better under Adam.
_THINNEST_MATRIX = 8
_SCHEDULES = ("constant", "linear", "cosine", "halving")


@dataclass(frozen=True)
class OuterLoop:
    """The outer optimiser and its schedule. A built-in schedule follows from the step and the run's length alone."""

    optimizer: Choice
    weight_decay: float
    schedule: Choice
    warmup: float
    halve_every: int
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        for name, choice, names in (
            ("optimizer", self.optimizer, _OPTIMIZERS),
            ("schedule", self.schedule, _SCHEDULES),
        ):
            path = choice.get("class_path", "") if isinstance(choice, dict) else choice
            if isinstance(path, str) and choice not in names and "." not in path:
                raise InputError(f"{name} must be one of {', '.join(names)}, or a class path, but is {choice!r}.")
        require_at_least(0, weight_decay=self.weight_decay, warmup=self.warmup)
        require_at_least(1, halve_every=self.halve_every)
        if self.warmup >= 1:
            raise InputError(f"warmup is a fraction of the run and must be under 1, but is {self.warmup}.")

    def idle_options(self) -> dict[str, str]:
        idle = {} if self.schedule == "halving" else {"halve_every": "the schedule is not `halving`"}
        return idle | ({} if self.schedule in _SCHEDULES else {"warmup": "a scheduler sets the rate"})

    def build(self, weights: Sequence[Tensor], lr: float, decayed: Sequence[Tensor] = ()) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [{"params": weights}]
        if self.weight_decay:
            chosen = set(map(id, decayed))
            groups = [
                {"params": [w for w in weights if id(w) in chosen], "weight_decay": self.weight_decay},
                {"params": [w for w in weights if id(w) not in chosen], "weight_decay": 0.0},
            ]
        if self.optimizer == "sgd":
            return torch.optim.SGD(groups, lr)
        if self.optimizer == "muon-all":
            return Muon(groups, (w for w in decayed if min(w.shape[:2]) > _THINNEST_MATRIX), lr=lr, weight_decay=0.0)
        if self.optimizer == "muon":
            return Muon(groups, (w for w in decayed if w.ndim == 4), lr=lr, weight_decay=0.0)
        if self.optimizer == "adam":
            return torch.optim.AdamW(groups, lr, eps=self.epsilon, weight_decay=0.0, fused=True)
        return _make(self.optimizer, groups, lr=lr)

    def configure(self, learner: LightningModule, lr: float) -> Any:
        """What `configure_optimizers` returns. A scheduler counts optimiser steps, as a stream has no epochs."""
        weights = [weight for weight in learner.parameters() if weight.requires_grad]
        # Decay would pull biases, scales and learned rates towards values with no meaning.
        layers = (w for name, w in learner.named_parameters() if name.startswith("network.") or ".weight" in name)
        optimizer = self.build(weights, lr, decayed=[w for w in layers if w.ndim > 1])
        if self.schedule in _SCHEDULES:
            return optimizer
        scheduler = {"scheduler": _make(self.schedule, optimizer), "interval": "step"}
        if isinstance(scheduler["scheduler"], ReduceLROnPlateau):
            interval = learner.trainer.val_check_interval  # type: ignore[attr-defined]
            frequency = interval if isinstance(interval, int) else STEPS_PER_EPOCH
            scheduler |= {"monitor": "val/loss", "frequency": frequency, "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def factor(self, step: int, steps: float) -> float:
        """The share of the full rate at step `step`, counted from 0, in a run of `steps`."""
        if math.isinf(steps) and (self.warmup or self.schedule in ("linear", "cosine")):
            raise InputError("A learning-rate schedule needs a run of known length. Set max_steps.")
        warm = self.warmup * steps if self.warmup else 0
        if step < warm:
            return min(1, (step + 1) / warm)
        progress = min(1, (step - warm) / (steps - warm))
        factors = {
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "halving": 0.5 ** (step // self.halve_every),
        }
        return factors.get(str(self.schedule), 1.0)

    def set_rates(self, trainer: Trainer, steps: float) -> None:
        """Scale each group's own rate for the coming step. Any scheduler that the Trainer has takes precedence."""
        if trainer.lr_scheduler_configs:
            return
        factor = self.factor(trainer.global_step, steps)
        for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
            if group.get("scheduled_lr") != group["lr"]:  # It is new, or a callback has set it.
                group["full_lr"] = group["lr"]
            group["lr"] = group["scheduled_lr"] = group["full_lr"] * factor


def _make(choice: Any, first: Any, **defaults: Any) -> Any:
    recipe: Any = {"class_path": choice} if isinstance(choice, str) else choice
    maker = recipe if callable(recipe) else resolve(recipe["class_path"], None)
    if not isinstance(maker, type):  # A function holds its own settings.
        return maker(first)
    given = {} if callable(recipe) else recipe.get("init_args", {}) | recipe.get("dict_kwargs", {})
    taken = {name: value for name, value in defaults.items() if name in constructor_parameters(maker)}
    return construct(maker, first, **taken | given)
