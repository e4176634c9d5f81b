"""The base class of methods that learn from a support set."""

from typing import Any

from torch import nn

from datamodules import EpisodicDataModule
from datamodules.errors import require_one_of
from fewshot.adaptation.kept_statistics import KeptStatistics
from fewshot.adaptation.normalisation import NORMALISATIONS, Normalisation, norm_layers, pretrained_norms
from fewshot.adaptation.objectives import Objective, ObjectiveName, objective_named
from fewshot.checks.pairing import check_pairing
from fewshot.interfaces.method import Method
from fewshot.learners.learner import Learner
from fewshot.records.classes import TrainingClasses
from fewshot.training.episodes import EpisodeFit
from fewshot.training.evaluation import Evaluator
from fewshot.training.intervals import calibrate_on_validation
from fewshot.training.step import Fit


class MetaLearner(Method, Learner):
    """A few-shot method. A subclass writes `adapt` for one task; batching and training come from here.

    Examples:
        >>> class SupportMean(fewshot.MetaLearner):
        ...     def adapt(self, support_x, support_y):
        ...         return lambda query_x: support_y.mean(0).expand(len(query_x), -1)

    Args:
        network: Any module that maps a batch of inputs to a batch of outputs. By default there is none, and
            `conditioned` passes its inputs on as they are.
        objective: What a task is: its loss and its metrics. By default, the DataModule says.
        monitor: The metric that picks the best checkpoint. By default, the objective's.
        normalisation: Where batch norm takes a query's statistics from: the `support` set, the stored
            `running` ones, or, `transductive`, all the queries together.
        keep_statistics: Whether batch norm uses its stored statistics throughout, and never updates them.
            By default, the layers that are pretrained or frozen do.
        compile: Compile the meta-gradient. By default, only runs on a CPU that are long enough to repay it.
    """

    takes = EpisodicDataModule
    _calibrated_at: int | None = None

    def __init__(
        self,
        network: nn.Module | None = None,
        *,
        objective: ObjectiveName | Objective | None = None,
        monitor: str | None = None,
        normalisation: Normalisation = "support",
        keep_statistics: bool | None = None,
        compile: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(nn.Identity() if network is None else network, **kwargs)
        require_one_of(NORMALISATIONS, normalisation=normalisation)
        self.normalisation, self.compile_step = normalisation, compile
        self.objective, self.monitor = objective_named(objective) if objective else None, monitor
        self.kept = KeptStatistics(keep_statistics)
        self.weights_replaced()

    def idle_options(self) -> dict[str, str]:
        idle = ("normalisation", "keep_statistics") if not norm_layers(self.network) else ()
        return super().idle_options() | dict.fromkeys(idle, "the network has no batch norm")

    def weights_replaced(self) -> None:
        """Decide anew which layers keep their statistics."""
        self.kept.settle(self.network, self.normalisation, self.history.pretrained_norms)

    def prepare(self, data: EpisodicDataModule | None, stage: str) -> None:
        super().prepare(data, stage)
        if stage == "fit" and self.history.pretrained_norms is None:
            self.history.pretrained_norms = pretrained_norms(self.network)
        if stage == "fit" and data:
            self.history.objective = data.objective
            self.history.seen.add(TrainingClasses.of(data))
        self.weights_replaced()

    def before_saving(self, data: Any) -> None:
        fitting = self._trainer and self._trainer.state.fn == "fit"
        if fitting and isinstance(data, EpisodicDataModule) and self._calibrated_at != self.global_step:
            # A checkpoint from before the first validation is soon replaced, and is not worth the time.
            found = calibrate_on_validation(self, data) if self.scores else None
            self.history.forecasting = found.record() if found else None
            self._calibrated_at = self.global_step if found else None

    def check(self, data: EpisodicDataModule, stage: str) -> None:
        check_pairing(self, data, stage)

    def new_fit(self) -> EpisodeFit:
        return EpisodeFit(self, self.outer_loop)

    def new_evaluator(self, fit: Fit | None) -> Evaluator:
        return Evaluator(self, fit)
