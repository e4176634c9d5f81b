"""What a task is: its loss, its named metrics and their directions, and the one that picks the best checkpoint."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules import Episode, InputError
from fewshot.adaptation.task import Predictor, current_settings, one_hot
from fewshot.recipes.recording import Recorded

ObjectiveName = Literal["classification", "regression", "multilabel", "dense", "gaussian", "grouped", "pixels"]
Direction = Literal["min", "max"]
IGNORED = -100  # As in torch's cross-entropy.
# The central 90% of a Gaussian lies within this many standard deviations.
_Z_90 = 1.6448536
# A perfect fit scores 100 dB, and not infinity.
_LEAST_ERROR = 1e-10
GROUPED_METHODS = (
    "With both a label and a task, a support set may lack a class, so the method needs a head of its own. Use "
    "MixedLogistic, or MAML or one of its relatives."
)


class Objective(Recorded):
    """The base of objectives. A subclass writes `loss`, and may add `metrics`.

    Examples:
        >>> class AbsoluteError(fewshot.Objective):
        ...     def loss(self, predictions, targets):
        ...         return (predictions - targets).abs().mean()
        >>> learner = fewshot.MAML(fewshot.MLP(1, 1), objective=AbsoluteError())
    """

    name: ClassVar[str] = "custom"
    #: Which way is better, for each metric that can rank checkpoints or runs.
    directions: ClassVar[Mapping[str, Direction]] = {"loss": "min"}
    #: The metric that picks the best checkpoint. The loss breaks ties.
    monitor: ClassVar[str] = "loss"
    #: Whether each example has one of the episode's ways for its label.
    classifies: ClassVar[bool] = False
    #: Whether predictions are logits, whose scale a head may learn, rather than values.
    gives_logits: ClassVar[bool] = False
    #: Whether predictions are the targets' means, followed by the logs of their standard deviations.
    has_variance: ClassVar[bool] = False

    def __init__(self) -> None:
        pass

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """A mean over the examples."""
        raise NotImplementedError

    def inner_loss(self, predictions: Tensor, targets: Tensor) -> Tensor | None:
        """What a gradient method descends on the support set, if that is not `loss`."""
        return None

    def outer_loss(self, loss: Tensor) -> Tensor:
        """What the outer loop descends, given one task's query loss. Results and the inner loop keep `loss` itself."""
        return loss

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Scalars besides the loss, by name."""
        return {}

    def statistics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """One task's sums, of any fixed shape, which an evaluation adds up over its episodes for `pooled_metrics`."""
        return {}

    def pooled_metrics(self, totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Scores of a whole evaluation, from the totals of `statistics`."""
        return {}

    def figures(self, episode: Episode, predict: Predictor) -> dict[str, Any]:
        """Matplotlib figures of an evaluation's first episode, by name."""
        return {}

    def as_outputs(self, targets: Tensor, dtype: torch.dtype) -> Tensor:
        """Targets in the shape of predictions, for heads that regress on them or read them."""
        return targets.to(dtype)

    def check(self, targets: Tensor) -> None:
        """Refuse targets whose values make no sense. It is called on a first episode."""

    def _require(self, holds: bool, needs: str, predictions: Tensor, targets: Tensor) -> None:
        if not holds:
            raise InputError(
                f"The {self.name} objective needs {needs}, but the predictions have shape {tuple(predictions.shape)} "
                f"and the targets {tuple(targets.shape)}, of type {targets.dtype}. Match the network to the data, "
                "or set --model.objective."
            )


class Classification(Objective):
    """Cross-entropy of (N, ways) logits and (N,) integer labels.

    Examples:
        >>> round(fewshot.Classification().loss(torch.zeros(4, 2), torch.tensor([0, 1, 1, 0])).item(), 3)
        0.693
    """

    name, monitor = "classification", "accuracy"
    classifies = gives_logits = True
    directions: ClassVar[Mapping[str, Direction]] = {"loss": "min", "accuracy": "max"}

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        fits = predictions.ndim == 2 and targets.shape == predictions.shape[:1] and not targets.is_floating_point()
        self._require(fits, "(N, ways) logits and (N,) integer labels", predictions, targets)
        return F.cross_entropy(predictions, targets.long())

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": (predictions.argmax(1) == targets).to(predictions.dtype).mean()}

    def as_outputs(self, targets: Tensor, dtype: torch.dtype) -> Tensor:
        return one_hot(targets, dtype)


class Regression(Objective):
    """Mean squared error of predictions and targets of one shape.

    Examples:
        >>> round(fewshot.Regression().loss(torch.zeros(4, 1), torch.full((4, 1), 2.0)).item(), 3)
        4.0
    """

    name = "regression"

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        self._require(predictions.shape == targets.shape, "predictions and targets of one shape", predictions, targets)
        return (predictions - targets).square().mean()


class Pixels(Regression):
    """Mean squared error of colours in [0, 1], with the peak signal-to-noise ratio in decibels as `psnr`.

    The outer loop descends the error's log, so that an easy image counts for as much as a hard one.

    Examples:
        >>> fewshot.Pixels().metrics(torch.zeros(4, 3), torch.full((4, 3), 0.1))["psnr"].round()
        tensor(20.)
    """

    name, monitor = "pixels", "psnr"
    directions: ClassVar[Mapping[str, Direction]] = {"loss": "min", "psnr": "max"}

    def outer_loss(self, loss: Tensor) -> Tensor:
        return (loss + _LEAST_ERROR).log()

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"psnr": -10 * (self.loss(predictions, targets) + _LEAST_ERROR).log10()}


class Gaussian(Objective):
    """Minus the log-likelihood of (N, targets) values, under (N, 2 × targets) means and log standard deviations.

    `mse` is the means' squared error. `coverage` is the share of all an evaluation's values that lie in their
    central 90% intervals. The source's own metrics, such as `psnr`, are of the means.

    Examples:
        >>> round(fewshot.Gaussian().loss(torch.zeros(4, 2), torch.zeros(4, 1)).item(), 3)
        0.919
    """

    name, monitor, has_variance = "gaussian", "log_likelihood", True
    directions: ClassVar[Mapping[str, Direction]] = {
        "loss": "min",
        "log_likelihood": "max",
        "mse": "min",
        "psnr": "max",
    }

    def _standardised(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The errors in standard deviations, and the logs of those."""
        fits = targets.ndim == 2 and predictions.shape == (len(targets), 2 * targets.shape[1])
        needs = "a mean and a log standard deviation for each floating-point target"
        self._require(fits and targets.is_floating_point(), needs, predictions, targets)
        mean, log_std = predictions.chunk(2, 1)
        return (targets - mean) * (-log_std).exp(), log_std

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        errors, log_std = self._standardised(predictions, targets)
        return (errors.square() / 2 + log_std).mean() + math.log(2 * math.pi) / 2

    def inner_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """The means' squared error. The likelihood's own steps grow as the variance shrinks, and diverge."""
        self._standardised(predictions, targets)
        return (predictions.chunk(2, 1)[0] - targets).square().mean()

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        metrics, mean = {"log_likelihood": -self.loss(predictions, targets)}, predictions.chunk(2, 1)[0]
        metrics["mse"] = (mean - targets).square().mean()
        source = OBJECTIVES.get(current_settings().objective or "")
        return metrics | (source.metrics(mean, targets) if isinstance(source, Regression) else {})

    def statistics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        covered = (self._standardised(predictions, targets)[0].abs() <= _Z_90).to(predictions.dtype)
        return {"covered": covered.sum(), "values": torch.ones_like(covered).sum()}

    def pooled_metrics(self, totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"coverage": totals["covered"] / totals["values"]}

    def as_outputs(self, targets: Tensor, dtype: torch.dtype) -> Tensor:
        raise InputError("This method predicts no variance. Use TNP, CNP, DeepKernelGP or a gradient method.")


class Grouped(Classification):
    """Cross-entropy where labels mean the same in every task, and a support set may lack some of them.

    Examples:
        >>> round(fewshot.Grouped().loss(torch.zeros(4, 2), torch.tensor([1, 1, 1, 1])).item(), 3)
        0.693
    """

    name, monitor, classifies = "grouped", "loss", False

    def as_outputs(self, targets: Tensor, dtype: torch.dtype) -> Tensor:
        raise InputError(GROUPED_METHODS)


class MultiLabel(Objective):
    """Binary cross-entropy of a logit for each label, and targets of the same shape that are 0 or 1.

    `accuracy` counts each label of each example. `f1` is micro-averaged over an episode.

    Examples:
        >>> round(fewshot.MultiLabel().loss(torch.zeros(4, 3), torch.ones(4, 3)).item(), 3)
        0.693
    """

    name, monitor, gives_logits = "multilabel", "f1", True
    directions: ClassVar[Mapping[str, Direction]] = {"loss": "min", "accuracy": "max", "f1": "max"}

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        self._require(predictions.shape == targets.shape, "logits and targets of one shape", predictions, targets)
        return (F.softplus(predictions, threshold=40) - predictions * targets.to(predictions.dtype)).mean()

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        chosen, true = (predictions > 0).to(predictions.dtype), (targets > 0.5).to(predictions.dtype)
        positives, wrong = chosen.sum() + true.sum(), (chosen - true).abs()
        return {"accuracy": 1 - wrong.mean(), "f1": 1 - wrong.sum() / positives.clamp(min=1)}

    def as_outputs(self, targets: Tensor, dtype: torch.dtype) -> Tensor:
        return 2 * targets.to(dtype) - 1

    def check(self, targets: Tensor) -> None:
        if ((targets < 0) | (targets > 1)).any():
            raise InputError(f"Multi-label targets are 0 or 1, but these run from {targets.min()} to {targets.max()}.")


class Dense(Objective):
    """Cross-entropy at each position: (N, classes, …) logits and (N, …) integer labels, of which −100 are ignored.

    `miou` is the mean intersection over union of the classes that an episode's queries show or are given.

    Examples:
        >>> round(fewshot.Dense().loss(torch.zeros(4, 2, 8, 8), torch.ones(4, 8, 8).long()).item(), 3)
        0.693
    """

    name, monitor, gives_logits = "dense", "miou", True
    directions: ClassVar[Mapping[str, Direction]] = {"loss": "min", "accuracy": "max", "miou": "max"}

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        fits = predictions.ndim > 2 and targets.shape == predictions[:, 0].shape and not targets.is_floating_point()
        self._require(fits, "(N, classes, …) logits and (N, …) integer labels", predictions, targets)
        total = F.cross_entropy(predictions.movedim(1, -1).flatten(0, -2), targets.flatten().long(), reduction="sum")
        return total / (targets != IGNORED).sum().clamp(min=1)

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        classes, labels = torch.arange(predictions.shape[1], device=targets.device), targets.reshape(-1, 1)
        chosen, true = (predictions.argmax(1).reshape(-1, 1) == classes) & (labels != IGNORED), labels == classes
        both, either = ((x.sum(0)).to(predictions.dtype) for x in (chosen & true, chosen | true))
        return {
            "accuracy": both.sum() / true.sum().clamp(min=1),
            "miou": (both / either.clamp(min=1)).sum() / (either > 0).sum().clamp(min=1),
        }

    def as_outputs(self, targets: Tensor, dtype: torch.dtype) -> Tensor:
        raise InputError("A head on flat features cannot label each position. Use MAML or one of its relatives.")


OBJECTIVES = {kind.name: kind() for kind in (Classification, Regression, MultiLabel, Dense, Gaussian, Grouped, Pixels)}


def objective_named(objective: "str | Objective") -> Objective:
    if isinstance(objective, Objective):
        return objective
    if objective not in OBJECTIVES:
        raise InputError(f"objective must be one of {', '.join(OBJECTIVES)}, or an Objective, but is {objective!r}.")
    return OBJECTIVES[objective]


def undeclared(targets: Tensor, trained_for: str | None) -> Objective:
    """The objective of a direct `adapt` call. Integer labels classify, unless training declared another kind."""
    if trained_for not in (None, "classification", "regression"):
        return objective_named(trained_for)
    return OBJECTIVES["regression" if targets.is_floating_point() else "classification"]
