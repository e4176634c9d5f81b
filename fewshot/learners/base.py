"""The contract of a method that learns from a support set."""

from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor, nn

from datamodules import Episode, EpisodicDataModule
from datamodules.errors import require_one_of
from datamodules.sampling.nested import Nested
from fewshot.adaptation.forward import Conditioned
from fewshot.adaptation.normalisation import NORMALISATIONS, Normalisation, norm_layers, pretrained_norms
from fewshot.adaptation.objectives import Direction, Objective, ObjectiveName, objective_named, undeclared
from fewshot.adaptation.task import Outcome, Predictor, Weights, current_settings
from fewshot.execution.choice import Wishes
from fewshot.learners import probes
from fewshot.learners.footprint import Footprint
from fewshot.learners.learner import Learner
from fewshot.learners.pairing import check_pairing
from fewshot.learners.statistics import KeptStatistics
from fewshot.training.episodes import EpisodeFit
from fewshot.training.evaluation import Evaluator
from fewshot.training.fitting import Fit
from fewshot.training.leaks import Seen
from fewshot.training.scores import as_metrics


class MetaLearner(Learner):
    """A few-shot method. A subclass writes `adapt` for one task; batching and training come from here.

    Args:
        network: Any module that maps a batch of inputs to a batch of outputs.
        objective: What a task is: its loss and its metrics. By default, the DataModule says.
        monitor: The metric that picks the best checkpoint. By default, the objective's.
        normalisation: Where batch norm takes a query's statistics from: the `support` set, the stored
            `running` ones, or, `transductive`, all the queries together.
        keep_statistics: Whether batch norm uses its stored statistics throughout, and never updates them.
            By default, the layers that are pretrained or frozen do.
        compile: Compile the meta-gradient. By default, only runs on a CPU that are long enough to repay it.
    """

    takes = EpisodicDataModule
    #: Whether the method takes any objective, rather than classification alone.
    regresses: ClassVar[bool] = True
    #: Whether the method trains on ordinary mini-batches, rather than on episodes.
    supervised: ClassVar[bool] = False
    #: Whether training under `running` estimates the stored statistics.
    estimates_statistics: ClassVar[bool] = False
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
        compile: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        require_one_of(NORMALISATIONS, normalisation=normalisation)
        self.normalisation, self.compile_step = normalisation, compile
        self.objective, self.monitor = objective_named(objective) if objective else None, monitor
        self.kept = KeptStatistics(keep_statistics)
        self.weights_replaced()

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
        idle = ("normalisation", "keep_statistics") if not norm_layers(self.network) else ()
        return super().idle_options() | dict.fromkeys(idle, "the network has no batch norm")

    def footprint(self, training: bool) -> Footprint:
        """What one task holds in memory, for refusing a job that would not fit."""
        return Footprint(support_passes=int(training))

    def wishes(self) -> Wishes:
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

    # What the outer loop and a run ask.

    def ranking(self, data: EpisodicDataModule) -> tuple[str, dict[str, Direction]]:
        objective = self.objective or objective_named(data.objective)
        return self.monitor or objective.monitor, {**objective.directions, **self.directions}

    def weights_replaced(self) -> None:
        """Decide anew which layers keep their statistics."""
        self.kept.settle(self.network, self.normalisation, self.history.pretrained_norms)

    def remarks(self) -> list[str]:
        kept = len(self.kept.layers)
        return [f"{kept} batch-norm layer(s) keep their statistics; see --model.keep_statistics."] * bool(kept)

    def prepare(self, data: EpisodicDataModule | None, stage: str) -> None:
        super().prepare(data, stage)
        if stage == "fit" and self.history.pretrained_norms is None:
            self.history.pretrained_norms = pretrained_norms(self.network)
        if stage == "fit" and data:
            self.history.objective = data.objective
            self.history.seen.add(Seen.of(data))
        self.weights_replaced()

    def check(self, data: EpisodicDataModule, stage: str) -> None:
        check_pairing(self, data, stage)

    def new_fit(self) -> EpisodeFit:
        return EpisodeFit(self)

    def new_evaluator(self, fit: Fit | None) -> Evaluator:
        return Evaluator(self, fit)

    definitions, trial_loss, observe = probes.definitions, probes.trial_loss, probes.observe
