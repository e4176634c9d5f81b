"""Scoring the batches of one validation or test."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from datamodules import Batch, Episode, MixedBatch
from datamodules.sampling import nested
from datamodules.sampling.episode import looked_up
from datamodules.storage.items import EmbeddedItems
from fewshot.adaptation.probing import buffers_restored
from fewshot.adaptation.task import Predictor, no_graph, running
from fewshot.checks.transduction import mixes_rows, note_transduction
from fewshot.execution.batching import map_tasks
from fewshot.execution.choice import PlanRequest, choose_map
from fewshot.interfaces.method import Method
from fewshot.interfaces.plan import Plan
from fewshot.training.scores import STATISTIC, Scores
from fewshot.training.step import Fit

# Inputs of up to this many values cost so little that every episode joins the curve.
_SMALL_INPUT = 256


def usable(episodes: Episode, device: torch.device, dtype: torch.dtype) -> Episode:
    """Episodes where the learner is, in tensors that autograd accepts."""
    return nested.each(lambda x: x.clone() if x.is_inference() else x, episodes.to(device, dtype))


def _is_small(batch: Batch) -> bool:
    first = batch.drawn.select(slice(1))
    inputs = (looked_up(first, batch.items) if batch.items else first).support_x
    return sum(math.prod(part.shape[2:]) for part in nested.tensors(inputs)) <= _SMALL_INPUT


class Evaluator:
    """Scores each episode's queries after adapting, and the first episodes' along the way too, for the curve.

    The curve has the first ten adaptation steps, every tenth and the last. For large inputs, it has 100 episodes.
    While fitting, it has three steps and 20 episodes.
    Where the learner has a shared embedding and the source's inputs recur, each input is embedded once.

    Attributes:
        plan: Chosen at the first batch, unless an earlier validation of the same fit has.
        transductive: Whether the first episodes' queries informed each other.
    """

    def __init__(self, learner: Method, fit: Fit | None) -> None:
        self.learner, self.fit = learner, fit
        self.plan: Plan | None = fit.validation_plan if fit else None
        fitting = learner.trainer.state.fn == "fit"
        self.dense_steps, self.episodes_probed, self.curve_episodes = (3, 1, 20) if fitting else (10, 10, 100)
        # A subclass that overrides only `adapt` must not be scored by its parent's steps.
        newest = next(cls for cls in type(learner).__mro__ if vars(cls).keys() & {"adapt", "adapt_steps"})
        self._has_steps = "adapt_steps" in vars(newest)
        self.transductive: bool | None = None
        self._features: EmbeddedItems | None = None
        self._objective: str | None = None
        self._steps: list[int] = []
        self._curve_end: float | None = None
        self._rows: dict[int, dict[str, list[float]]] = {}

    def score(self, batch: Batch | MixedBatch) -> None:
        for group in filter(len, batch.groups):
            self._objective = group.objective
            self._curve_end = self._curve_end or (math.inf if _is_small(group) else self.curve_episodes)
            tables = self._map(partial(self._curve, min(group.indices) < self._curve_end), group)
            curves = {name: table.tolist() for name, table in tables.items()}
            for i, index in enumerate(group.indices):
                kept = slice(None if index < self._curve_end else -1, None)
                self._rows[index] = {name: table[i][kept] for name, table in curves.items()}

    def predict(self, batch: Batch | MixedBatch) -> Tensor | list[Tensor]:
        """(tasks, queries, …) predictions after adapting or, where their shapes vary, a list of each task's."""
        if isinstance(batch, MixedBatch):
            found = {i: x for group in batch.groups for i, x in zip(group.indices, self.predict(group), strict=True)}
            return [found[index] for index in sorted(found)]
        if not len(batch):
            return torch.empty(0)
        return self._map(lambda adapt, episode: adapt(*episode[:2])(episode.query_x), batch)

    def finish(self) -> Scores:
        """Every process's scores together. All processes must call this."""
        if self.fit:
            self.fit.validation_plan = self.plan
        with running(self.learner.placement[0], objective=self._objective):
            return Scores.gather(self._steps, self._rows).pooled(self.learner.pooled_metrics)

    def _map(self, task: Callable[[Any, Episode], Any], batch: Batch) -> Any:
        learner = self.learner
        with no_graph():
            if self.transductive is None:
                self._start(batch)
            episodes = looked_up(batch.drawn, self._features) if self._features else batch.episodes
            batch = batch.holding(usable(episodes, *learner.placement))
            task = partial(task, learner.adapt_embedded if self._features else learner.adapt)
            self.plan = self.plan or choose_map(learner, task, batch, PlanRequest.of(learner), bool(self._features))
            with buffers_restored(learner):
                return map_tasks(task, batch, self.plan)

    def _start(self, batch: Batch) -> None:
        first = batch.drawn.select(slice(self.episodes_probed))
        first = usable(looked_up(first, batch.items) if batch.items else first, *self.learner.placement)
        self.transductive = note_transduction(self.learner, first, batch)
        if batch.items and (embedding := self.learner.shared_embedding()):
            embed = partial(self._embed, embedding)
            # A network that mixes its inputs has no one embedding for each.
            if not (self.transductive and mixes_rows(embed, torch.cat([first.support_x[0, :2], first.query_x[0, :2]]))):
                self._features = EmbeddedItems(batch.items, embed, self.learner.known_features)

    def _embed(self, embedding: Predictor, inputs: Tensor) -> Tensor:
        with running(self.learner.placement[0]), buffers_restored(self.learner):
            return embedding(nested.place(inputs, *self.learner.placement))

    def _curve(self, whole: bool, adapt: Any, episode: Episode) -> dict[str, Tensor]:
        """Each metric of one task, at each scored step if the `whole` curve is wanted, and otherwise at the last."""
        support, stepwise = episode[:2], self._has_steps and not self._features
        predictors: Iterable[Predictor] = self.learner.adapt_steps(*support) if stepwise else [adapt(*support)]

        def row(predict: Predictor) -> dict[str, Tensor]:
            predictions = predict(episode.query_x)
            sums = self.learner.statistics(predictions, episode.query_y)
            metrics = self.learner.query_outcome(predictions, episode.query_y).metrics
            return {
                **metrics,
                **{STATISTIC + name: torch.as_tensor(value, device=predictions.device) for name, value in sums.items()},
            }

        rows = {}
        for step, predict in enumerate(predictors):
            if whole and (step <= self.dense_steps or step % 10 == 0):
                rows[step] = row(predict)
        if step not in rows:
            rows[step] = row(predict)
        self._steps = max(self._steps, list(rows), key=len)
        return nested.stack(list(rows.values()))
