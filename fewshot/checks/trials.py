"""Short trials of a learner on a first task, which leave no trace in it. Reinforcement learning registers its own."""

from contextlib import suppress
from functools import singledispatch

import torch
from torch import Tensor

from datamodules import Draws, Episode, EpisodicDataModule, InputError, Split, TaskStream
from datamodules.sampling import nested
from fewshot.adaptation.objectives import objective_named
from fewshot.adaptation.probing import abridged, on_either, probing
from fewshot.adaptation.task import running
from fewshot.interfaces.method import Method
from fewshot.interfaces.metrics import STANDARD, UNCHECKED, as_metrics
from fewshot.interfaces.trainable import Trainable


def every_metric(learner: Method, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """The metrics that an evaluation of this one task would have, the pooled ones included."""
    metrics = learner.query_outcome(predictions, targets).metrics
    pooled = learner.pooled_metrics(
        {name: torch.as_tensor(x) for name, x in learner.statistics(predictions, targets).items()}
    )
    return as_metrics(metrics["loss"], {name: value for name, value in metrics.items() if name != "loss"} | pooled)


@singledispatch
def definitions(learner: Trainable, data: TaskStream, split: Split) -> tuple[str, dict[str, str]]:
    """The objective's name, and for each metric a text that is equal only where two learners mean the same."""
    raise NotImplementedError


@singledispatch
def trial_loss(learner: Trainable, data: TaskStream) -> float:
    """A quick loss on the first training task, enough to tell a sound learner from one that has blown up."""
    raise NotImplementedError


@singledispatch
def observe(learner: Trainable, data: TaskStream, split: Split) -> list[Tensor]:
    """The split's first task and what the learner makes of it, which any option that acts must change."""
    raise NotImplementedError


@definitions.register
def _definitions(learner: Method, data: EpisodicDataModule, split: Split) -> tuple[str, dict[str, str]]:
    # Two losses may share a name and a class. Their values on fixed, made-up predictions tell them apart.
    objective = learner.objective or objective_named(data.objective)

    def define(episode: Episode) -> dict[str, str]:
        x, y, queries, targets = episode.to(*learner.placement)
        like = learner.adapt(x, y)(queries)
        made_up = torch.from_numpy(3 * Draws(0, "predictions", [0]).normal(*like.shape)[0]).to(like)
        own, usual = every_metric(learner, made_up, targets), {}
        with suppress(InputError):  # A loss of the user's may take predictions that the standard one does not.
            standard = objective_named(objective.name)
            usual = {"loss": standard.loss(made_up, targets)} | standard.metrics(made_up, targets)
            usual |= standard.pooled_metrics(standard.statistics(made_up, targets))
        try:
            objective_named(data.objective).loss(made_up, targets)
            text = "own ({:.4g})"
        except InputError:
            text = "own ({:.4g}) " + UNCHECKED
        return {n: STANDARD if n in usual and x.isclose(usual[n]) else text.format(x) for n, x in own.items()}

    with torch.no_grad(), probing(learner.eval()), running(learner.placement[0], objective=data.objective):
        return objective.name, on_either(define, data.sample(split), lambda: data.episode(split, 0))


@trial_loss.register
def _trial_loss(learner: Method, data: EpisodicDataModule) -> float:
    ways = data.ways("train", 0)
    with torch.no_grad(), probing(learner), running(learner.device, ways, objective=data.objective):
        episode = data.episode("train", 0).to(*learner.placement)
        return on_either(lambda e: learner.meta_loss(e).loss.item(), abridged(episode, ways), lambda: episode)


@observe.register
def _observe(learner: Method, data: EpisodicDataModule, split: Split) -> list[Tensor]:
    episode = data.episode(split, 0).to(*learner.placement)
    with torch.no_grad(), probing(learner), running(learner.placement[0], objective=data.objective):
        predictions = learner.adapt(episode.support_x, episode.support_y)(episode.query_x)
        metrics = every_metric(learner, predictions, episode.query_y)
    return nested.tensors((episode, predictions, metrics))
