"""Episodic LightningDataModules. An episode is a pure function of (seed, split, index)."""

from datamodules.base import EpisodicDataModule
from datamodules.classes import ClassTasks
from datamodules.episode import Batch, Episode, EpisodeSize, Split
from datamodules.errors import InputError
from datamodules.from_dataset import FromDataset
from datamodules.from_learn2learn import FromLearn2Learn
from datamodules.image_folder import ImageFolder
from datamodules.mini_imagenet import MiniImageNet
from datamodules.omniglot import Omniglot
from datamodules.randomness import Draws
from datamodules.sinusoid import Sinusoid
from datamodules.subspace import Subspace
from datamodules.table import Table
from datamodules.tasks import Tasks

__all__ = [
    "Batch",
    "ClassTasks",
    "Draws",
    "Episode",
    "EpisodeSize",
    "EpisodicDataModule",
    "FromDataset",
    "FromLearn2Learn",
    "ImageFolder",
    "InputError",
    "MiniImageNet",
    "Omniglot",
    "Sinusoid",
    "Split",
    "Subspace",
    "Table",
    "Tasks",
]
