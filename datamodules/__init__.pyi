from .base import EpisodicDataModule as EpisodicDataModule
from .errors import InputError as InputError
from .sampling.classes import ClassTasks as ClassTasks
from .sampling.episode import Batch as Batch
from .sampling.episode import Episode as Episode
from .sampling.episode import EpisodeSize as EpisodeSize
from .sampling.episode import MixedBatch as MixedBatch
from .sampling.episode import Split as Split
from .sampling.randomness import Draws as Draws
from .sampling.tasks import Tasks as Tasks
from .sources.from_dataset import FromDataset as FromDataset
from .sources.from_learn2learn import FromLearn2Learn as FromLearn2Learn
from .sources.image_folder import ImageFolder as ImageFolder
from .sources.mini_imagenet import MiniImageNet as MiniImageNet
from .sources.omniglot import Omniglot as Omniglot
from .sources.sinusoid import Sinusoid as Sinusoid
from .sources.subspace import Subspace as Subspace
from .sources.table import Table as Table
from .sources.text import Text as Text

__all__: list[str]
