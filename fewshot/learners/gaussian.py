"""The base of methods that predict a mean and a standard deviation."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal

from datamodules import EpisodicDataModule, InputError
from datamodules.sampling.nested import Nested
from fewshot.adaptation.objectives import Objective, ObjectiveName, objective_named
from fewshot.adaptation.task import Predictive, Predictor, check_support
from fewshot.learners.base import MetaLearner

# Or a constant target would send the log-likelihood to infinity.
_LEAST_STD = 1e-3


class GaussianLearner(MetaLearner):
    """A regression method with a predictive distribution. A subclass writes `posterior`.

    Examples:
        >>> class Spread(fewshot.GaussianLearner):
        ...     def posterior(self, support_x, support_y):
        ...         return lambda x: torch.distributions.Normal(support_y.mean(0).expand(len(x), -1), 1.0)

    Args:
        network: A module that maps inputs to features.
        objective: Under `gaussian`, `adapt` predicts each target's mean and then the log of each standard deviation.
            Under `regression`, it predicts the means alone.
    """

    takes_empty_support: ClassVar[bool] = True
    makes_own_variance: ClassVar[bool] = True

    def __init__(
        self, network: nn.Module, *, objective: ObjectiveName | Objective | None = "gaussian", **kwargs: Any
    ) -> None:
        super().__init__(network, objective=objective, **kwargs)

    def check(self, data: EpisodicDataModule, stage: str) -> None:
        if data.objective and objective_named(data.objective).gives_logits:
            raise InputError(
                f"{type(self).__name__} only regresses, and these tasks have classes. "
                "For classes that every group shares, use MixedLogistic."
            )
        super().check(data, stage)

    def posterior(self, support_x: Nested, support_y: Tensor) -> Predictive:
        """A function from queries to a `Normal` of shape (queries, targets). The support set may be empty."""
        raise NotImplementedError(f"{type(self).__name__} must define posterior(support_x, support_y).")

    def predictive(self, support_x: Nested, support_y: Tensor) -> Predictive:
        check_support(support_x, support_y, may_be_empty=True)
        if not support_y.is_floating_point() or support_y.ndim != 2:
            raise InputError(
                f"{type(self).__name__} regresses, and needs floating-point targets of shape (examples, targets). "
                f"These have type {support_y.dtype} and shape {tuple(support_y.shape)}."
            )
        return self.posterior(support_x, support_y.to(self.placement[1]))

    def adapt(self, support_x: Nested, support_y: Tensor) -> Predictor:
        predictive = self.predictive(support_x, support_y)
        with_variance = self.objective_for(support_y).has_variance

        def predict(query_x: Nested) -> Tensor:
            normal = predictive(query_x)
            return torch.cat([normal.loc, normal.scale.log()], 1) if with_variance else normal.loc

        return predict


def normal(mean: Tensor, std: Tensor) -> Normal:
    """Without the checks of its values, which a batched task cannot make."""
    return Normal(mean, std, validate_args=False)


def normal_from_outputs(outputs: Tensor) -> Normal:
    """From a network's means, followed by a number for each that grows with its standard deviation."""
    mean, spread = outputs.chunk(2, 1)
    return normal(mean, _LEAST_STD + F.softplus(spread))


def require_targets(learner: MetaLearner, outputs: int, support_y: Tensor) -> None:
    if support_y.shape[1] != outputs:
        raise InputError(
            f"{type(learner).__name__} was built for {outputs} target(s), and this task has {support_y.shape[1]}."
        )
