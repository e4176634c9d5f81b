"""The base LightningModule: the contract of a method, and the hooks through which Lightning runs it."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import torch
from lightning import LightningModule
from torch import Tensor, nn

from datamodules import Batch, Episode, EpisodicDataModule, InputError, MixedBatch
from datamodules.errors import require_at_least, require_one_of
from datamodules.sampling.nested import Nested
from fewshot.adaptation.forward import Conditioned
from fewshot.adaptation.normalisation import NORMALISATIONS, Normalisation, norm_layers
from fewshot.adaptation.objectives import Direction, Objective, ObjectiveName, objective_named, undeclared
from fewshot.adaptation.task import Outcome, Predictor, Weights, current_settings
from fewshot.execution.choice import Wishes
from fewshot.execution.plan import Plan
from fewshot.learners.footprint import Footprint
from fewshot.learners.hooks import essential, keep_essential_hooks
from fewshot.learners.pairing import check_pairing, keep_preprocessing, prepare
from fewshot.learners.statistics import KeptStatistics
from fewshot.recipes.building import flatten
from fewshot.recipes.recording import Recorded, describe
from fewshot.training import checkpoints
from fewshot.training.evaluation import Evaluator
from fewshot.training.fitting import Fit
from fewshot.training.optimisation import Choice, OuterLoop
from fewshot.training.reporting import report
from fewshot.training.scores import Scores, as_metrics


class MetaLearner(Recorded, LightningModule):
    """A few-shot method. A subclass writes `adapt` for one task; batching and training come from here.

    Args:
        network: Any module that maps a batch of inputs to a batch of outputs.
        objective: What a task is: its loss and its metrics. By default, the DataModule says.
        monitor: The metric that picks the best checkpoint. By default, the objective's.
        normalisation: Where batch norm takes a query's statistics from: the `support` set, the stored
            `running` ones, or, `transductive`, all the queries together.
        keep_statistics: Whether batch norm uses its stored statistics throughout, and never updates them.
            By default, the layers that are pretrained or frozen do.
        optimizer: The outer optimiser: `adam`, `sgd`, `muon` (Adam but for convolution filters), or a class path.
        lr: The outer learning rate.
        weight_decay: Decay of the weight matrices and filters.
        schedule: How the outer rate falls: `constant`, `linear`, `cosine`, `halving`, or a scheduler's class path.
        warmup: The fraction of the run over which the rate first rises.
        halve_every: Steps between halvings, under the `halving` schedule.
        compile: Compile the meta-gradient. By default, only runs on a CPU that are long enough to repay it.
        tasks_per_chunk: How many tasks run together; 1 is a plain loop. By default, set by their size.
    """

    #: Whether the method takes any objective, rather than classification alone.
    regresses: ClassVar[bool] = True
    #: Whether the network ends in one output per way or target, rather than in features.
    needs_head: ClassVar[bool] = False
    #: Whether the method trains on ordinary mini-batches, rather than on episodes.
    supervised: ClassVar[bool] = False
    #: Whether training under `running` estimates the stored statistics.
    estimates_statistics: ClassVar[bool] = False
    #: The weights and buffers that `adapt` does not read.
    for_training_only: ClassVar[Collection[str]] = ()
    #: Which way is better, for the metrics that a subclass adds.
    directions: ClassVar[Mapping[str, Direction]] = {}
    #: The fraction of training done, for losses that anneal.
    progress: Tensor
    #: These exist only while the Trainer fits, or evaluates.
    fit_state: Fit
    evaluator: Evaluator
    #: Where the evaluations of a sweep leave their features for each other.
    known_features: dict[str, Any] | None = None

    def __init__(
        self,
        network: nn.Module,
        *,
        objective: ObjectiveName | Objective | None = None,
        monitor: str | None = None,
        normalisation: Normalisation = "support",
        keep_statistics: bool | None = None,
        optimizer: Choice = "adam",
        lr: float = 0.001,
        weight_decay: float = 0.0,
        schedule: Choice = "constant",
        warmup: float = 0.0,
        halve_every: int = 2000,
        compile: bool | None = None,
        tasks_per_chunk: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise InputError(f"network must be a torch.nn.Module, but is {network!r}.")
        require_one_of(NORMALISATIONS, normalisation=normalisation)
        require_at_least(0, lr=lr)
        require_at_least(1, tasks_per_chunk=tasks_per_chunk)
        self.network, self.normalisation = network, normalisation
        self.objective, self.monitor = objective_named(objective) if objective else None, monitor
        self.lr = lr
        self.outer_loop = OuterLoop(optimizer, weight_decay, schedule, warmup, halve_every)
        self.compile_step, self.tasks_per_chunk = compile, tasks_per_chunk
        self.register_buffer("progress", torch.zeros(()), persistent=False)
        self.history = checkpoints.History()
        self.kept = KeptStatistics(keep_statistics)
        self.settle_statistics()
        #: How training tasks run. It is chosen at the first step, and checkpoints keep it.
        self.plan: Plan | None = None
        #: The latest validation or test.
        self.scores: Scores | None = None
        #: How the training data's files became inputs.
        self.preprocessing: dict[str, Any] | None = None

    def __init_subclass__(cls) -> None:
        keep_essential_hooks(cls, MetaLearner)

    # What a method writes.

    def adapt(self, support_x: Nested, support_y: Tensor) -> Predictor:
        """Learn one task, and return a function from queries to logits or values. Store nothing on `self`."""
        raise NotImplementedError(f"{type(self).__name__} must define adapt(support_x, support_y).")

    def adapt_steps(self, support_x: Nested, support_y: Tensor) -> Iterator[Predictor]:
        """The predictor before adapting and after each step, for a method that takes steps."""
        yield self.adapt(support_x, support_y)

    def meta_loss(self, episode: Episode) -> Outcome:
        """One task's training loss: by default, the query loss after adapting."""
        predict = self.adapt(episode.support_x, episode.support_y)
        return self.query_outcome(predict(episode.query_x), episode.query_y)

    def training_outcome(self, episode: Episode) -> Outcome:
        """What a training step runs: `meta_loss`, and whatever the base of a family adds to it."""
        return self.meta_loss(episode)

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """The loss of support and query sets alike."""
        return self.objective_for(targets).loss(predictions, targets)

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """One task's scores besides the loss. Each is logged, stored and compared under its name."""
        return self.objective_for(targets).metrics(predictions, targets)

    def traces(self, support_x: Nested, support_y: Tensor) -> dict[str, Tensor]:
        """Quantities to plot against the adaptation step, by name."""
        return {}

    def shared_embedding(self) -> Predictor | None:
        """A map of inputs that is the same in every evaluation task. A method with one defines `adapt_embedded`."""
        return None

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        """`adapt`, for inputs that have been through the network."""
        raise NotImplementedError

    def idle_options(self) -> dict[str, str]:
        """The options that the other settings leave without effect, each with the reason."""
        idle = ("normalisation", "keep_statistics") if not norm_layers(self.network) else ()
        return self.outer_loop.idle_options() | dict.fromkeys(idle, "the network has no batch norm")

    def footprint(self, training: bool) -> Footprint:
        """What one task holds in memory, for refusing a job that would not fit."""
        return Footprint(support_passes=int(training))

    def wishes(self) -> Wishes:
        """What the choice of a plan must know of this learner."""
        return Wishes(self.tasks_per_chunk, self.compile_step)

    # What a method can use.

    def objective_for(self, targets: Tensor) -> Objective:
        """The learner's own objective, or else the one that these targets' source declares."""
        declared = self.objective or current_settings().objective
        return objective_named(declared) if declared else undeclared(targets, self.history.objective)

    def conditioned(self, support_x: Nested, weights: Weights | None = None) -> Conditioned:
        """The network as a function of queries, normalised as `normalisation` says."""
        return Conditioned(self.network, support_x, self.normalisation, weights, self.kept.layers)

    def query_outcome(self, predictions: Tensor, targets: Tensor) -> Outcome:
        """The loss of these predictions, with the metrics that go with it."""
        loss = self.loss(predictions, targets)
        return Outcome(loss, as_metrics(loss, self.metrics(predictions.detach(), targets)))

    @property
    def transductive(self) -> bool:
        """Whether a query's prediction depends on the other queries: by `normalisation`, or as measured."""
        shares = self.normalisation == "transductive" and len(norm_layers(self.network)) > len(self.kept.layers)
        return shares or self.history.transductive

    @property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        """Where the weights really are, and their precision. `device` and `dtype` can lag behind both."""
        weight = next(self.network.parameters(), self.progress)
        return weight.device, weight.dtype

    def ranking(self, data: EpisodicDataModule) -> tuple[str, dict[str, Direction]]:
        """The metric that picks the best checkpoint on this data, and the direction of each that has one."""
        objective = self.objective or objective_named(data.objective)
        return self.monitor or objective.monitor, {**objective.directions, **self.directions}

    def settle_statistics(self) -> None:
        """Decide anew which layers keep their statistics, as after loading other weights into the network."""
        self.kept.settle(self.network, self.normalisation, self.history.pretrained_norms)

    # Before the first step.

    @essential
    def setup(self, stage: str) -> None:
        if self.trainer.precision in ("16-mixed", "16-true", "bf16-true"):
            raise InputError("Inner updates need float32. For reduced precision, use bf16-mixed.")
        if self.trainer.strategy.root_device.type == "mps":
            raise InputError("Apple's MPS lacks the float64 that gradients are checked in. Set accelerator to cpu.")
        data = getattr(self.trainer, "datamodule", None)
        prepare(self, data := data if isinstance(data, EpisodicDataModule) else None, stage)
        if data:
            self.check(data, stage)
        if not self.hparams:
            self.save_hyperparameters(flatten(describe(self), "model") | {"model.lr": self.lr})

    def check(self, data: EpisodicDataModule, stage: str) -> None:
        """Raise `InputError` if this learner cannot run that Trainer stage on that data."""
        check_pairing(self, data, stage)

    # Training.

    def configure_optimizers(self) -> Any:
        return self.outer_loop.configure(self, self.lr)

    @essential
    def on_fit_start(self) -> None:
        if not self.training:
            self.train()

    @essential
    def on_train_start(self) -> None:
        self.fit_state = Fit(self)

    @essential
    def on_train_epoch_start(self) -> None:
        self.fit_state.start_epoch()

    def training_step(self, batch: Batch | MixedBatch, batch_idx: int) -> Tensor:
        return self.fit_state.loss(batch)

    @essential
    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.fit_state.before_update(optimizer)

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self.fit_state.clip()

    @essential
    def on_train_batch_end(self, outputs: Any, batch: Batch | MixedBatch, batch_idx: int) -> None:
        self.fit_state.after_batch()

    @essential
    def on_train_end(self) -> None:
        del self.fit_state  # Compiled code cannot be copied or pickled with the learner.

    @essential
    def on_fit_end(self) -> None:
        """Leave the learner ready to use, as `load` does."""
        self.eval()

    # Evaluation.

    @essential
    def on_validation_start(self) -> None:
        self.evaluator = Evaluator(self, getattr(self, "fit_state", None) if self.trainer.state.fn == "fit" else None)

    def validation_step(self, batch: Batch | MixedBatch, batch_idx: int) -> None:
        self.evaluator.score(batch)

    def predict_step(self, batch: Batch | MixedBatch, batch_idx: int) -> Tensor | list[Tensor]:
        """The (tasks, queries, …) predictions of a batch of test episodes, after adapting."""
        return self.evaluator.predict(batch)

    @essential
    def on_validation_epoch_end(self) -> None:
        self.scores = self.evaluator.finish()
        del self.evaluator  # It holds the features of a whole split.
        report(self, "test" if self.trainer.testing else "val", self.scores.scalars())

    on_test_start = on_predict_start = on_validation_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    # Checkpoints.

    @essential
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["fewshot"] = checkpoint.get("fewshot", {}) | checkpoints.record_of(self)

    @essential
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.apply_record(self, checkpoint)
        keep_preprocessing(self.preprocessing, getattr(self._trainer, "datamodule", None))
        self.settle_statistics()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path | IO[bytes],
        map_location: Any = None,
        hparams_file: None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        trust: Collection[str] = (),
        **changes: Any,
    ) -> Self:
        """The stored learner with its settings, but for `changes`. It loads tensors and primitives only."""
        learner = checkpoints.load_as(cls, checkpoint_path, trust, strict is not False, changes)
        return learner.to(map_location) if isinstance(map_location, str | torch.device) else learner
