"""Finding out before the first step that a learner does not suit its data."""

from typing import TYPE_CHECKING

import torch

from datamodules import EpisodicDataModule, InputError, Split
from fewshot.gradients import seeded
from fewshot.normalisation import require_running_statistics

if TYPE_CHECKING:
    from fewshot.learner import MetaLearner


def check_pairing(learner: "MetaLearner", data: EpisodicDataModule, stage: str) -> None:
    name = type(learner).__name__
    if data.eval_size.ways is None and not learner.regresses:
        raise InputError(f"{name} only classifies, and this data is regression. Try MAML or Ridge.")
    if stage == "fit" and learner.supervised != bool(data.supervised_batch):
        needs = "mini-batches: set" if learner.supervised else "episodes: unset"
        raise InputError(f"{name} trains on {needs} --data.supervised_batch.")
    if learner.normalisation == "running" and not learner.shared_embedding():
        require_running_statistics(learner.network)
    for split in data.splits(stage):
        _try_one_episode(learner, data, split)


def _try_one_episode(learner: "MetaLearner", data: EpisodicDataModule, split: Split) -> None:
    name, episode = type(learner).__name__, data.episode(split, 0).to(*learner.placement)
    try:
        with torch.no_grad(), seeded(0, learner.placement[0]):
            if split != "train":
                learner.loss(learner.adapt(episode.support_x, episode.support_y)(episode.query_x), episode.query_y)
            # The mean over no queries is NaN, unless the method does without them.
            elif learner.meta_loss(episode).loss.isnan() and not len(episode.query_x):
                raise InputError(f"{name} learns from queries: raise --data.train_queries.")
    except (RuntimeError, IndexError) as error:
        shape = tuple(episode.support_x.shape[1:])
        cropped = split == "train" and shape != data.dimensions().input_shape
        advice = "Raise --data.crop_size to the images' own size" if cropped else "Match the network to the data"
        raise InputError(
            f"{name} cannot run on the {split} split's inputs, of shape {shape}"
            f" with {data.size(split).ways or 'no'} classes. {advice}. ({error})"
        ) from error
