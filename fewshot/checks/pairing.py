"""Finding out before the first step if a learner and its data do not suit each other."""

from contextlib import suppress
from functools import partial

import torch
from torch.nn.parameter import is_lazy

from datamodules import ClassTasks, Episode, EpisodicDataModule, InputError, Split
from datamodules.sampling.loader import require_every_class
from datamodules.sampling.nested import tensors
from fewshot.adaptation.normalisation import require_running_statistics
from fewshot.adaptation.objectives import GROUPED_METHODS, objective_named
from fewshot.adaptation.probing import on_either, probing
from fewshot.adaptation.task import no_graph, running
from fewshot.checks.memory import check_memory
from fewshot.checks.trials import every_metric
from fewshot.interfaces.method import Method
from fewshot.recipes.ownership import is_stock
from fewshot.records.classes import LeakError, TrainingClasses


def check_pairing(learner: Method, data: EpisodicDataModule, stage: str) -> None:
    """Raise `InputError` unless the learner can run this Trainer stage on this data."""
    name, objective = type(learner).__name__, learner.objective or objective_named(data.objective)
    if objective.name == "grouped" and not learner.regresses:
        raise InputError(GROUPED_METHODS)
    if not (objective.classifies or learner.regresses):
        raise InputError(f"{name} only classifies, and this data is {objective.name}. Try MAML or Ridge.")
    if stage == "fit" and learner.supervised != bool(data.supervised_batch):
        needs = "mini-batches: set" if learner.supervised else "episodes: unset"
        raise InputError(f"{name} trains on {needs} --data.supervised_batch.")
    if any(map(is_lazy, learner.parameters())):
        raise InputError("The network has lazy layers. Run it once on an input, before it is given to a learner.")
    if stage == "fit" and not any(weight.requires_grad for weight in learner.parameters()):
        raise InputError(f"{name} has no weight to train. Unfreeze the network.")
    will_estimate = learner.shared_embedding() or (stage == "fit" and learner.estimates_statistics)
    if learner.kept.wish or (learner.normalisation == "running" and not will_estimate):
        require_running_statistics(learner.network)
    for split in data.splits(stage):
        if split != "train":
            _check_leaks(learner.history.seen, data, split)
        with no_graph(), probing(learner), running(learner.placement[0], objective=data.objective):
            _try_one_episode(learner, data, split)


def _check_leaks(seen: TrainingClasses, data: EpisodicDataModule, split: Split) -> None:
    if data.splits_share_classes:
        return
    try:
        seen.refuse(data, split)
    except LeakError as leak:
        tasks = data.tasks(split)
        assert isinstance(tasks, ClassTasks)
        own = TrainingClasses.of(data)
        if not (own.by_content(tasks) or any(map(own.named, tasks.classes))):
            raise
        advice = "If its splits are meant to share classes, give the DataModule `splits_share_classes = True`."
        raise LeakError(f"This DataModule's own splits overlap. {leak} {advice}") from None


def _try_one_episode(learner: Method, data: EpisodicDataModule, split: Split) -> None:
    def whole() -> Episode:
        episode = data.episode(split, 0).to(*learner.placement)
        if data.objective == "classification" and not data.tasks(split).complete:
            require_every_class(episode.select(None), data.ways(split, 0) or 0, split, range(1))
        return episode

    small = data.sample(split).to(*learner.placement)
    try:
        check_memory(learner, data, split, small.support_x)
        on_either(partial(_run, learner, data, split), small, whole)
        if (shapes := data.shapes(split)) and data.size(split).ways and data.tasks(split).complete:
            for ways in shapes.way_bounds(data.tasks(split).class_count):  # A head of fixed size fails one of them.
                with suppress(RuntimeError, IndexError):  # A method may need more than one example of each.
                    _run(learner, data, split, data.sample(split, ways).to(*learner.placement))
    except (RuntimeError, IndexError) as error:
        if not is_stock(learner, ("fewshot.", "torch.nn.", "timm.", "torchvision.")) or "memory" in str(error):
            raise
        shape = tuple(tensors(small.support_x)[0].shape[1:])
        cropped = split == "train" and shape != data.dimensions().input_shape
        advice = "Raise --data.crop_size to the images' own size" if cropped else "Match the network to the data"
        raise InputError(
            f"{type(learner).__name__} cannot run on the {split} split's inputs, of shape {shape}"
            f" with {data.size(split).ways or 'no'} classes. {advice}. ({error})"
        ) from error


def _run(learner: Method, data: EpisodicDataModule, split: Split, episode: Episode) -> None:
    name = type(learner).__name__
    learner.objective_for(episode.support_y).check(episode.support_y)
    if split == "train":
        # The mean over no queries is NaN, unless the method does without them.
        if learner.meta_loss(episode).loss.isnan() and not len(episode.query_y):
            raise InputError(f"{name} learns from queries: raise --data.train_queries.")
        return
    predictions: torch.Tensor = learner.adapt(episode.support_x, episode.support_y)(episode.query_x)
    metrics, (monitor, directions) = every_metric(learner, predictions, episode.query_y), learner.ranking(data)
    if learner.monitor and monitor not in metrics:
        raise InputError(f"monitor must be one of {name}'s metrics, {', '.join(metrics)}, but is {monitor!r}.")
    if monitor not in directions:
        raise InputError(
            f'Say which way is better for {monitor!r}, with `directions = {{"{monitor}": "min"}}` in {name}.'
        )
