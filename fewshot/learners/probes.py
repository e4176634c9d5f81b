"""Short trials of a `MetaLearner` on a first episode, which leave no trace in it."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from datamodules import Draws, Episode, EpisodicDataModule, InputError, Split
from datamodules.sampling import nested
from fewshot.adaptation.objectives import objective_named
from fewshot.adaptation.task import running
from fewshot.execution.probing import abridged, on_either, probing
from fewshot.training.scores import STANDARD, UNCHECKED


def definitions(learner: Any, data: EpisodicDataModule, split: Split) -> tuple[str, dict[str, str]]:
    """Two losses may share a name and a class. Their values on fixed, made-up predictions tell them apart."""
    objective = learner.objective or objective_named(data.objective)

    def define(episode: Episode) -> dict[str, str]:
        x, y, queries, targets = episode.to(*learner.placement)
        like = learner.adapt(x, y)(queries)
        made_up = torch.from_numpy(3 * Draws(0, "predictions", [0]).normal(*like.shape)[0]).to(like)
        own, usual = learner.query_outcome(made_up, targets).metrics, {}
        with suppress(InputError):  # A loss of the user's may take predictions that the standard one does not.
            standard = objective_named(objective.name)
            usual = {"loss": standard.loss(made_up, targets)} | standard.metrics(made_up, targets)
        try:
            objective_named(data.objective).loss(made_up, targets)
            text = "own ({:.4g})"
        except InputError:
            text = "own ({:.4g}) " + UNCHECKED
        return {n: STANDARD if n in usual and x.isclose(usual[n]) else text.format(x) for n, x in own.items()}

    with torch.no_grad(), probing(learner.eval()), running(learner.placement[0], objective=data.objective):
        return objective.name, on_either(define, data.sample(split), lambda: data.episode(split, 0))


def trial_loss(learner: Any, data: EpisodicDataModule) -> float:
    ways = data.ways("train", 0)
    with torch.no_grad(), probing(learner), running(learner.device, ways, objective=data.objective):
        episode = data.episode("train", 0).to(*learner.placement)
        return on_either(lambda e: learner.meta_loss(e).loss.item(), abridged(episode, ways), lambda: episode)


def observe(learner: Any, data: EpisodicDataModule, split: Split) -> list[Tensor]:
    episode = data.episode(split, 0).to(*learner.placement)
    with torch.no_grad(), probing(learner), running(learner.placement[0], objective=data.objective):
        predictions = learner.adapt(episode.support_x, episode.support_y)(episode.query_x)
        outcome = learner.query_outcome(predictions, episode.query_y)
    return nested.tensors((episode, predictions, dict(outcome.metrics)))
