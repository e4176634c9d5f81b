"""Scoring the batches of one validation or test."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from datamodules import Batch, Episode
from fewshot.batching import map_tasks
from fewshot.plan import Plan, choose_plan
from fewshot.scores import Scores
from fewshot.task import Predictor, running

if TYPE_CHECKING:
    from fewshot.learner import MetaLearner


@contextmanager
def _no_graph() -> Iterator[None]:
    """Lightning evaluates in inference mode, within which no inner gradient could be taken."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Evaluator:
    """Scores queries after each of the first `dense_steps` adaptation steps, every tenth, and the last."""

    def __init__(self, learner: "MetaLearner", dense_steps: int) -> None:
        self.learner, self.dense_steps = learner, dense_steps
        # A subclass that overrides only `adapt` must not be scored by its parent's steps.
        newest = next(cls for cls in type(learner).__mro__ if vars(cls).keys() & {"adapt", "adapt_steps"})
        self._has_steps = "adapt_steps" in vars(newest)
        self.plan: Plan | None = None
        self.steps: list[int] = []
        self.rows: dict[int, list[list[float]]] = {}

    def embed(self, inputs: Tensor) -> Tensor:
        """The learner's shared embedding, for the loader to apply to each input once."""
        learner, embedding = self.learner, self.learner.shared_embedding()
        assert embedding is not None
        inputs = inputs.to(*learner.placement) if inputs.is_floating_point() else inputs.to(learner.device)
        with learner.trainer.precision_plugin.forward_context(), running(learner.device), torch.no_grad():
            return embedding(inputs)

    def score(self, batch: Batch) -> None:
        if not len(batch):
            return
        with _no_graph():
            episodes = batch.episodes.to(*self.learner.placement)
            batch.episodes = Episode(*(p.clone() if p.is_inference() else p for p in episodes))
            task = partial(self._curve, batch.embedded)
            self.plan = self.plan or choose_plan(
                self.learner, task, batch, tasks_per_chunk=self.learner.tasks_per_chunk, compile=False
            )
            self.rows.update(zip(batch.indices, map_tasks(task, batch, self.plan).tolist(), strict=True))

    def _curve(self, embedded: bool, episode: Episode) -> Tensor:
        """A (scored steps, metrics) table for one task."""
        support = episode.support_x, episode.support_y
        predictors: Iterable[Predictor]
        if embedded:
            predictors = [self.learner.adapt_embedded(*support)]
        else:
            predictors = self.learner.adapt_steps(*support) if self._has_steps else [self.learner.adapt(*support)]

        def row(predict: Predictor) -> Tensor:
            metrics = self.learner.query_outcome(predict(episode.query_x), episode.query_y).metrics
            return torch.stack(list(metrics.values()))

        rows = {}
        for step, predict in enumerate(predictors):
            if step <= self.dense_steps or step % 10 == 0:
                rows[step] = row(predict)
        if step not in rows:
            rows[step] = row(predict)
        self.steps = list(rows)
        return torch.stack(list(rows.values()))

    def finish(self) -> Scores:
        """Every process's scores together. All processes must call this."""
        return Scores.gather(self.steps, self.rows)
