"""The base LightningModule: it owns the steps, the metrics and the optimiser of every method."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from lightning import LightningModule
from torch import Tensor, nn

from datamodules import Batch, Episode, EpisodicDataModule, InputError
from datamodules.errors import require_at_least, require_one_of
from fewshot.batching import MetaGradient, add_values, as_tensors, with_gradient
from fewshot.checks import check_pairing
from fewshot.evaluation import Evaluator
from fewshot.forward import Conditioned
from fewshot.normalisation import NORMALISATIONS, Normalisation, norm_layers
from fewshot.optimisation import OptimizerName, OuterLoop, Schedule
from fewshot.plan import Plan, choose_plan
from fewshot.recipes import Recorded, describe
from fewshot.reporting import PendingMetrics, report, sum_over_processes
from fewshot.scores import Scores
from fewshot.task import Outcome, Predictor, Weights, task_loss

CHECKPOINT_FORMAT = 1


class DivergedError(InputError):
    """Training reached a loss or weights that are not finite."""

    def __init__(self, step: int) -> None:
        super().__init__(
            f"The loss or the weights were NaN or infinite by step {step}, so training stopped. Checkpoints "
            "keep the last finite weights. In a new --run_dir, lower --model.lr or --model.inner_lr, or set "
            "--trainer.gradient_clip_val."
        )


class MetaLearner(Recorded, LightningModule):
    """A few-shot method. A subclass writes `adapt` for one task; batching and training come from here.

    Args:
        network: Any module that maps a batch of inputs to a batch of outputs.
        normalisation: Where batch norm takes a query's statistics from: the `support` set, the stored
            `running` ones, or, `transductive`, all the queries together.
        optimizer: The outer optimiser. `muon` is Adam but for convolution filters. Both decouple weight decay.
        lr: The outer learning rate.
        weight_decay: Decay of the weight matrices and filters.
        schedule: How the outer rate falls over `max_steps`.
        warmup: The fraction of the run over which the rate first rises.
        halve_every: Steps between halvings, under the `halving` schedule.
        compile: Compile the meta-gradient. By default, only runs on a CPU that are long enough to repay it.
        tasks_per_chunk: How many tasks run together; 1 is a plain loop. By default, set by their size.
    """

    #: Whether the method accepts float targets.
    regresses: ClassVar[bool] = True
    #: Whether the network ends in one output per way or target, rather than in features.
    needs_head: ClassVar[bool] = False
    #: Whether the method trains on ordinary mini-batches, rather than on episodes.
    supervised: ClassVar[bool] = False
    #: Whether the meta-gradient may flow through inner gradients.
    second_order: ClassVar[bool] = True
    #: The fraction of training done, for losses that anneal.
    progress: Tensor

    def __init__(
        self,
        network: nn.Module,
        *,
        normalisation: Normalisation = "support",
        optimizer: OptimizerName = "adam",
        lr: float = 0.001,
        weight_decay: float = 0.0,
        schedule: Schedule = "constant",
        warmup: float = 0.0,
        halve_every: int = 2000,
        compile: bool | None = None,
        tasks_per_chunk: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise InputError(f"network must be a torch.nn.Module, but is {network!r}.")
        require_one_of(NORMALISATIONS, normalisation=normalisation)
        require_at_least(1, tasks_per_chunk=tasks_per_chunk)
        self.network = network
        self.normalisation = normalisation
        self.outer_loop = OuterLoop(optimizer, lr, weight_decay, schedule, warmup, halve_every)
        self.compile_step, self.tasks_per_chunk = compile, tasks_per_chunk
        self.register_buffer("progress", torch.zeros(()), persistent=False)
        #: How training tasks run. It is chosen at the first step, and checkpoints keep it.
        self.plan: Plan | None = None
        #: The latest validation or test.
        self.scores: Scores | None = None
        #: How the training data's files became inputs.
        self.preprocessing: dict[str, Any] | None = None

    # What a method writes.

    def adapt(self, support_x: Tensor, support_y: Tensor) -> Predictor:
        """Learn one task, and return a function from queries to logits or values. Store nothing on `self`."""
        raise NotImplementedError(f"{type(self).__name__} must define adapt(support_x, support_y).")

    def adapt_steps(self, support_x: Tensor, support_y: Tensor) -> Iterator[Predictor]:
        """The predictor before adapting and after each step, for a method that takes steps."""
        yield self.adapt(support_x, support_y)

    def meta_loss(self, episode: Episode) -> Outcome:
        """One task's training loss: by default, the query loss after adapting."""
        predict = self.adapt(episode.support_x, episode.support_y)
        return self.query_outcome(predict(episode.query_x), episode.query_y)

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """The loss of support and query sets alike."""
        return task_loss(predictions, targets)

    def traces(self, support_x: Tensor, support_y: Tensor) -> dict[str, Tensor]:
        """Quantities to plot against the adaptation step, by name."""
        return {}

    def shared_embedding(self) -> Predictor | None:
        """A map of inputs that is the same in every evaluation task, so that each input needs it once.

        A method that has one defines `adapt_embedded` too.
        """
        return None

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        """`adapt`, for inputs that have been through the network."""
        raise NotImplementedError

    # What a method can use.

    @property
    def transductive(self) -> bool:
        """Whether a query's prediction depends on the other queries."""
        return self.normalisation == "transductive" and bool(norm_layers(self.network))

    @property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        """Where the weights really are, and their precision. `device` and `dtype` can lag behind both."""
        weight = next(self.network.parameters(), self.progress)
        return weight.device, weight.dtype

    def conditioned(self, support_x: Tensor, weights: Weights | None = None) -> Conditioned:
        """The network as a function of queries, normalised as `normalisation` says."""
        return Conditioned(self.network, support_x, self.normalisation, weights)

    def query_outcome(self, predictions: Tensor, targets: Tensor) -> Outcome:
        """The loss of these predictions, with the metrics that go with it."""
        metrics = {"loss": self.loss(predictions, targets)}
        if not targets.is_floating_point():
            metrics["accuracy"] = (predictions.argmax(-1) == targets).to(predictions.dtype).mean()
        return Outcome(metrics["loss"], metrics)

    # Checks before the first step.

    def setup(self, stage: str) -> None:
        if self.trainer.precision in ("16-mixed", "16-true", "bf16-true"):
            raise InputError("Inner updates need float32. For reduced precision, use bf16-mixed.")
        if isinstance(data := getattr(self.trainer, "datamodule", None), EpisodicDataModule):
            self.check(data, stage)
            if stage == "fit":
                self.preprocessing = data.preprocessing()

    def check(self, data: EpisodicDataModule, stage: str) -> None:
        """Raise `InputError` if this learner cannot run that Trainer stage on that data."""
        check_pairing(self, data, stage)

    # Training.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        if not weights:
            raise InputError(f"{type(self).__name__} has no weight to train. Unfreeze the network.")
        # Decay would pull biases, scales and learned rates towards values with no meaning.
        layers = (w for name, w in self.named_parameters() if name.startswith("network.") or ".weight" in name)
        return self.outer_loop.build(weights, decayed=[w for w in layers if w.ndim > 1])

    def on_fit_start(self) -> None:
        if not self.training:
            self.train()

    def on_fit_end(self) -> None:
        """Leave the learner ready to use, as `load` does."""
        self.eval()

    def on_train_start(self) -> None:
        self._steps = self.trainer.max_steps if self.trainer.max_steps > 0 else self._steps_in_epochs()
        self._meta_gradient: MetaGradient | None = None
        self._state: dict[str, Tensor] = {}
        self._state_tasks = 0
        self._unlogged = PendingMetrics()

    def _steps_in_epochs(self) -> float:
        if self.trainer.max_epochs != -1:
            return self.trainer.estimated_stepping_batches
        if self.outer_loop.warmup or self.outer_loop.schedule in ("linear", "cosine"):
            raise InputError("A learning-rate schedule needs a run of known length. Set max_steps.")
        return math.inf

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        batch.episodes = batch.episodes.to(*self.placement)
        self.progress.fill_(self.global_step / self._steps)
        if self._meta_gradient is None:
            self._meta_gradient = MetaGradient(self, self.meta_loss, self._training_plan(batch))
        gradients, metrics, state = self._meta_gradient(batch)
        self.plan = self._meta_gradient.plan
        self._state, self._state_tasks = add_values(self._state, state), self._state_tasks + batch.total
        self._unlogged.add(metrics, batch.total)
        # DDP averages over processes, which turns this into the mean over tasks however they are shared.
        scale = self.trainer.world_size / batch.total
        return with_gradient(metrics["objective"], scale, gradients, self._meta_gradient.weights)

    def _training_plan(self, batch: Batch) -> Plan:
        """A resumed run keeps its plan, and with it its rounding."""
        if self.plan and self.trainer.ckpt_path and self.plan.device == self.device.type:
            return self.plan
        task = partial(as_tensors, self.meta_loss)
        steps = self.trainer.max_steps * self.trainer.accumulate_grad_batches
        return choose_plan(self, task, batch, steps, self.tasks_per_chunk, self.compile_step)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            group["lr"] = self.outer_loop.rate(self.global_step, self._steps)
        for name, total in sum_over_processes(self.trainer, self._state).items():
            self.get_buffer(name).copy_(total / self._state_tasks)
        self._state, self._state_tasks = {}, 0

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning declines to clip for a fused optimiser, fearing loss scaling, which is never used here."""
        if limit := self.trainer.gradient_clip_val:
            by_value = self.trainer.gradient_clip_algorithm == "value"
            (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)(self.parameters(), limit)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        """Log means over the steps since the last entry. Only here does a step wait for the device."""
        step = self.global_step
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        due = step % (interval or math.inf) == 0 or step == self._steps
        if self._state_tasks or not due:
            return
        means = self._unlogged.take_means(self.trainer)
        if not math.isfinite(means["objective"]):
            raise DivergedError(step)
        report(self, "train", means | {"lr": self.outer_loop.rate(step - 1, self._steps)})

    def on_train_end(self) -> None:
        self._meta_gradient = None  # Compiled code cannot be copied or pickled with the learner.

    # Evaluation.

    def on_validation_start(self) -> None:
        self._start_evaluation(self.trainer.val_dataloaders)

    def on_test_start(self) -> None:
        self._start_evaluation(self.trainer.test_dataloaders)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluator.score(batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluator.score(batch)

    def on_validation_epoch_end(self) -> None:
        self._finish_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._finish_evaluation("test")

    def _start_evaluation(self, loader: Any) -> None:
        self._evaluator = Evaluator(self, dense_steps=3 if self.trainer.state.fn == "fit" else 10)
        loader.embed = self._evaluator.embed if self.shared_embedding() else None

    def _finish_evaluation(self, prefix: str) -> None:
        self.scores = self._evaluator.finish()
        report(self, prefix, self.scores.scalars())

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not all(weight.isfinite().all() for weight in self.parameters()):
            raise DivergedError(self.global_step)
        checkpoint["fewshot"] = checkpoint.get("fewshot", {}) | {
            "format": CHECKPOINT_FORMAT,
            "model": describe(self),
            "plan": self.plan and self.plan._asdict(),
            "preprocessing": self.preprocessing,
            "float64": self.placement[1] == torch.float64,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = checkpoint["fewshot"]
        if record["float64"]:
            self.double()  # Lightning converts only after loading, which would round the weights.
        self.plan = record["plan"] and Plan(**record["plan"])
        self.preprocessing = record["preprocessing"]
