"""The base of every DataModule of support and query sets."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

from datamodules.errors import InputError, require_at_least, require_at_most, require_one_of
from datamodules.sampling import nested
from datamodules.sampling.classes import ClassTasks, MiniBatches
from datamodules.sampling.episode import Episode, EpisodeSize, Split
from datamodules.sampling.loader import EpisodeLoader
from datamodules.sampling.randomness import Draws
from datamodules.sampling.shapes import Count, Points, Ranges, Shapes, bounds, size_and_shapes
from datamodules.sampling.tasks import Tasks
from datamodules.storage.memory import require_memory
from datamodules.stream import TaskStream

MAX_EXAMPLES_PER_CLASS = 10_000
MAX_WORKERS = 128
# Drawing holds the stored inputs, their floats, and the random numbers that chose or made them.
_COPIES_WHILE_DRAWING = 3
_EVALUATION_BATCH_BYTES = 2**26


class Dimensions(NamedTuple):
    """The sizes that a network must be built for.

    Attributes:
        input_shape: The shape of one input, or of the first of its tensors.
        outputs: The ways of a training episode, or else the shared labels, or the size of a target.
        classes: The number of training classes, where mini-batches carry global labels.
    """

    input_shape: tuple[int, ...]
    outputs: int
    classes: int | None


class EpisodicDataModule(TaskStream):
    """Streams of episodes, each a pure function of (seed, split, index). Subclasses write `load`.

    Examples:
        >>> datamodules.Subspace(ways=(2, 2), shots=3, queries=4).episode("test", 0).query_y.shape
        torch.Size([8])

    Args:
        ways: Classes in an episode, or null for regression. A pair is a range, drawn from for each episode.
        shots: Support examples of each class. A pair is a range, drawn from for each class.
        queries: Query examples of each class.
        sampling: Under `meta-dataset`, that benchmark's rule sets all three, in training too.
        query_imbalance: Draw the classes' shares of the queries from a Dirichlet distribution of this
            concentration, in training too. Lower is less even.
        train_ways: Ways in training, if they differ from evaluation's.
        train_shots: Shots in training, if they differ from evaluation's.
        train_queries: Queries in training, if they differ from evaluation's.
        supervised_batch: Train on ordinary mini-batches of this size, with global labels.
        num_workers: Background processes that draw episodes. They never change the episodes.
    """

    def __init__(
        self,
        *,
        ways: Count | None = 5,
        shots: Count = 1,
        queries: int = 15,
        sampling: Literal["uniform", "meta-dataset"] = "uniform",
        query_imbalance: float | None = None,
        train_ways: Count | None = None,
        train_shots: Count | None = None,
        train_queries: int | None = None,
        supervised_batch: int | None = None,
        num_workers: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        counts = {"ways": ways, "train_ways": train_ways, "shots": shots, "train_shots": train_shots}
        for name, count in counts.items():
            require_at_least(1 + name.endswith("ways"), **{name: count and bounds(name, count)[0]})
        require_one_of(("uniform", "meta-dataset"), sampling=sampling)
        require_at_least(2, supervised_batch=supervised_batch)
        require_at_least(1, queries=queries)
        require_at_least(1e-3, query_imbalance=query_imbalance)
        require_at_most(10**6, query_imbalance=query_imbalance)
        require_at_least(0, train_queries=train_queries, num_workers=num_workers)
        require_at_most(MAX_WORKERS, num_workers=num_workers)
        rule = sampling == "meta-dataset", query_imbalance
        if ways is None and (train_ways or supervised_batch or any(rule)):
            raise InputError(
                "Regression tasks have no classes: unset train_ways, supervised_batch, sampling and query_imbalance."
            )
        self.eval_size, self._eval_shapes = size_and_shapes(ways, shots, queries, *rule)
        self.train_size, self._train_shapes = size_and_shapes(
            train_ways or ways, train_shots or shots, queries if train_queries is None else train_queries, *rule
        )
        if max(*self.eval_size[1:], *self.train_size[1:]) > MAX_EXAMPLES_PER_CLASS:
            raise InputError(f"Shots and queries are limited to {MAX_EXAMPLES_PER_CLASS:,} each.")
        self.sampling, self.query_imbalance = sampling, query_imbalance
        self.supervised_batch = supervised_batch
        self.num_workers = num_workers
        self._loaded: dict[Split, Tasks] = {}

    @abstractmethod
    def load(self, split: Split) -> Tasks:
        """Read one split. It is called once, and only for splits that are used."""

    @cached_property
    def objective(self) -> str:
        """What the tasks are. A source of `multilabel` or `dense` tasks sets this attribute."""
        return "classification" if self.eval_size.ways else "regression"

    @property
    def shared_labels(self) -> Sequence[str]:
        """Under the `grouped` objective, the labels that all tasks share, in the order of their numbers."""
        return ()

    def idle_options(self) -> dict[str, str]:
        """The options that the other settings leave without effect, each with the reason."""
        training = "train_ways", "train_shots", "train_queries"
        if self.sampling == "meta-dataset":
            return dict.fromkeys(
                ("ways", "shots", "queries", *training), "Meta-Dataset's rule sets the episodes' shape"
            )
        return dict.fromkeys(
            training if self.supervised_batch else (), "supervised_batch replaces the training episodes"
        )

    def protocol(self) -> dict[str, Any]:
        """The shape of evaluation episodes, as a result file gives it."""
        protocol, shapes = self.eval_size._asdict(), self._eval_shapes
        if isinstance(shapes, Ranges):
            ranges = {"ways": shapes.way_range, "shots": shapes.shot_range}
            protocol |= {name: [least, most] for name, (least, most) in ranges.items() if least < most}
        elif isinstance(shapes, Points):
            least, most = shapes.shot_range
            protocol |= {"shots": [least, most] if least < most else least}
            protocol |= {"queries": None if shapes.total else shapes.queries}
        elif shapes:
            protocol = dict.fromkeys(protocol)
        return protocol | {"sampling": self.sampling, "query_imbalance": self.query_imbalance}

    def figures(self, episode: Episode, predict: Callable[[Any], Any]) -> dict[str, Any]:
        """Matplotlib figures of an evaluation's first episode, by name, given a learner's predictor for it."""
        return {}

    def forget(self, *cached: str) -> None:
        """Have the splits loaded anew, and these cached properties with them."""
        self._loaded.clear()
        for name in cached:
            vars(self).pop(name, None)

    def tasks(self, split: Split) -> Tasks:
        """The split's tasks, checked against the episode size."""
        if split not in self._loaded:
            tasks = self.load(split)
            if split == "train" and self.supervised_batch:
                if not isinstance(tasks, ClassTasks):
                    raise InputError(f"{type(self).__name__} has no fixed classes for supervised_batch.")
                tasks = MiniBatches(tasks.items, tasks.classes, tasks.digest, tasks.augment)
            self._loaded[split] = tasks
            try:
                tasks.check(self.size(split), split)
                self._check_memory(split)
            except InputError:
                del self._loaded[split]
                raise
        return self._loaded[split]

    def _check_memory(self, split: Split) -> None:
        tasks = self.tasks_per_step if split == "train" else 1
        require_memory(
            _COPIES_WHILE_DRAWING * tasks * sum(self.examples(split)) * self._example_bytes(split),
            f"Drawing {tasks:,} episode(s) of the {split} split",
            "Lower --data.tasks_per_step, the ways, the shots or the queries.",
        )

    def _example_bytes(self, split: Split) -> int:
        x, y, _, _ = self.sample(split)
        return sum(part[0].nbytes for part in nested.tensors((x, y)))

    def sample(self, split: Split, ways: int | None = None) -> Episode:
        """A first episode, with at most one example of each class in each set, to learn shapes from."""
        size = self.size(split)
        small = EpisodeSize(ways or size.ways, 1, min(1, size.queries))
        return self.tasks(split).draw(Draws(self._seed(split), split, [0]), small).select(0)

    def examples(self, split: Split) -> tuple[int, int]:
        """How many support examples and queries an episode of the split holds, at most."""
        if shapes := self.shapes(split):
            return shapes.most_examples(self.tasks(split).class_count)
        size = self.size(split)
        groups = 1 if split == "train" and self.supervised_batch else size.ways or 1
        return groups * size.shots, groups * size.queries

    def size(self, split: Split) -> EpisodeSize:
        """The ways, shots and queries of the split's episodes or, where they vary, that it must be able to fill."""
        if split != "train":
            return self.eval_size
        if self.supervised_batch:
            tasks = self._loaded.get("train") or self.tasks("train")
            assert isinstance(tasks, ClassTasks)
            return EpisodeSize(len(tasks.classes), self.supervised_batch, 0)
        return self.train_size

    def shapes(self, split: Split) -> Shapes | None:
        """The rule of the split's episodes, if they vary in shape."""
        if split != "train":
            return self._eval_shapes
        return None if self.supervised_batch else self._train_shapes

    def ways(self, split: Split, index: int) -> int | None:
        """The classes in that episode of the split."""
        if (ways := self.size(split).ways) and (shapes := self.shapes(split)):
            return shapes.ways(Draws(self._seed(split), split, [index]), self.tasks(split).class_count)
        return ways

    def episode(self, split: Split, index: int) -> Episode:
        """Episode `index` of a split, with no task dimension."""
        tasks, draws, size = self.tasks(split), Draws(self._seed(split), split, [index]), self.size(split)
        shapes = self.shapes(split)
        if shapes and (sizes := shapes.sizes(draws)):
            return tasks.draw(draws, sizes[0]).select(0)
        return (tasks.draw_shaped(draws, size, shapes) if shapes else tasks.draw(draws, size)).select(0)

    def dimensions(self) -> Dimensions:
        """The sizes that a network must be built for."""
        x, y, _, _ = self.sample("train")
        classes = self.size("train").ways if self.supervised_batch else None
        outputs = self.train_size.ways or len(self.shared_labels) or y[0].numel()
        return Dimensions(tuple(nested.tensors(x)[0].shape[1:]), outputs, classes)

    def _evaluation_batch(self, split: Split) -> int:
        fitting = _EVALUATION_BATCH_BYTES // (sum(self.examples(split)) * self._example_bytes(split))
        return max(min(fitting, 100), 1)

    def _loader(self, split: Split, batch_size: int, episodes: int) -> EpisodeLoader:
        tasks = self.tasks(split)
        if self.trainer and not self.num_workers:
            tasks = tasks.on(self.trainer.strategy.root_device)
        stream = self._seed(split), split, batch_size, episodes
        return EpisodeLoader(*stream, tasks, self.size(split), self.objective, self.shapes(split), self.num_workers)
