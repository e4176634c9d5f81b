"""A method that learns from a support set: what it writes, and what it can use."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Normal

from datamodules import Episode, EpisodicDataModule, InputError
from datamodules.sampling.nested import Nested
from fewshot.adaptation.forward import Conditioned, run_network
from fewshot.adaptation.kept_statistics import KeptStatistics
from fewshot.adaptation.normalisation import Measured, Normalisation, norm_layers
from fewshot.adaptation.objectives import Direction, Objective, objective_named, undeclared
from fewshot.adaptation.task import Outcome, Predictive, Predictor, Weights, current_settings
from fewshot.interfaces.metrics import as_metrics
from fewshot.interfaces.plan import Footprint
from fewshot.interfaces.trainable import Trainable


class Method(Trainable):
    """The algorithm's side of a `MetaLearner`, which is all that training, batching and the checks see of one."""

    objective: Objective | None
    monitor: str | None
    normalisation: Normalisation
    kept: KeptStatistics
    #: Whether autograd's gradient of `meta_loss` is meant to be its true derivative. The first step checks that.
    exact_gradient: bool = True
    #: Whether the method takes any objective, rather than classification alone.
    regresses: ClassVar[bool] = True
    #: Whether the method trains on ordinary mini-batches, rather than on episodes.
    supervised: ClassVar[bool] = False
    #: Whether `adapt` takes a support set with no example, and then predicts from its prior.
    takes_empty_support: ClassVar[bool] = False
    #: Whether the method has a variance without a network output for it.
    makes_own_variance: ClassVar[bool] = False
    #: Whether training under `running` estimates the stored statistics.
    estimates_statistics: ClassVar[bool] = False
    #: Where the evaluations of a sweep leave their features for each other.
    known_features: dict[str, Any] | None = None

    # What a method writes.

    def adapt(self, support_x: Nested, support_y: Tensor) -> Predictor:
        """Learn one task. Store nothing on `self`.

        Args:
            support_x: The inputs, of shape (examples, …), or a dict or a tuple of such tensors.
            support_y: Classes from 0 to ways − 1, of shape (examples,), or values of shape (examples, targets).

        Returns:
            A function from queries of shape (queries, …) to logits (queries, ways) or values (queries, targets).
        """
        raise NotImplementedError(f"{type(self).__name__} must define adapt(support_x, support_y).")

    def adapt_steps(self, support_x: Nested, support_y: Tensor) -> Iterator[Predictor]:
        """The predictor before adapting and after each step, for a method that takes steps."""
        yield self.adapt(support_x, support_y)

    def predictive(self, support_x: Nested, support_y: Tensor) -> Predictive:
        """`adapt`, as a function from queries to a `torch.distributions.Normal`, for a method that has a variance."""
        if not self.objective_for(support_y).has_variance:
            raise InputError(f"{type(self).__name__} predicts no variance, unless it trains with objective='gaussian'.")
        predict = self.adapt(support_x, support_y)

        def predictive(query_x: Nested) -> Normal:
            mean, log_std = predict(query_x).chunk(2, 1)
            return Normal(mean, log_std.exp(), validate_args=False)

        return predictive

    def meta_loss(self, episode: Episode) -> Outcome:
        """One task's training loss: by default, the query loss after adapting."""
        predict = self.adapt(episode.support_x, episode.support_y)
        return self.query_outcome(predict(episode.query_x), episode.query_y)

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """The loss of support and query sets alike."""
        return self.objective_for(targets).loss(predictions, targets)

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """One task's scores besides the loss. Each is logged, stored and compared under its name."""
        return self.objective_for(targets).metrics(predictions, targets)

    def statistics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """One task's sums, of any fixed shape, which an evaluation adds up over its episodes for `pooled_metrics`."""
        return self.objective_for(targets).statistics(predictions, targets)

    def pooled_metrics(self, totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Scores of a whole evaluation, such as a calibration error, from the totals of `statistics`."""
        declared = self.objective or current_settings().objective
        return objective_named(declared).pooled_metrics(totals) if declared else {}

    def figures(self, episode: Episode, predict: Predictor) -> dict[str, Any]:
        """Matplotlib figures of an evaluation's first episode, by name, for `test` and TensorBoard."""
        return {}

    def traces(self, support_x: Nested, support_y: Tensor) -> dict[str, Tensor]:
        """Quantities to plot against the adaptation step, by name."""
        return {}

    def shared_embedding(self) -> Predictor | None:
        """A map of inputs that is the same in every evaluation task. A method with one defines `adapt_embedded`."""
        return None

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        """`adapt`, for inputs that have been through the network."""
        raise NotImplementedError

    def footprint(self, training: bool) -> Footprint:
        """What one task holds in memory."""
        return Footprint(support_passes=int(training))

    # What a method can use.

    def objective_for(self, targets: Tensor) -> Objective:
        """The learner's own objective, or else the one that these targets' source declares."""
        declared = self.objective or current_settings().objective
        return objective_named(declared) if declared else undeclared(targets, self.history.objective)

    def conditioned(self, support_x: Nested, weights: Weights | None = None) -> Conditioned:
        """The network as a function of queries, normalised as `normalisation` says.

        Args:
            support_x: The task's support inputs.
            weights: Any adapted weights, by name, to use in place of the network's own.

        Returns:
            A function from inputs to the network's outputs. Its `support_output` holds those of the support set.
        """
        return Conditioned(self.network, support_x, self.current_normalisation, weights, self.kept.layers)

    def query_outcome(self, predictions: Tensor, targets: Tensor) -> Outcome:
        """The loss of these predictions, with the metrics that go with it."""
        loss = self.loss(predictions, targets)
        metrics = as_metrics(loss, self.metrics(predictions.detach(), targets))
        return Outcome(self.objective_for(targets).outer_loss(loss), metrics)

    def has_variance(self, targets: Tensor) -> bool:
        """Whether `predictive` can be called."""
        return self.makes_own_variance or self.objective_for(targets).has_variance

    @property
    def transductive(self) -> bool:
        """Whether a query's prediction depends on the other queries: by `normalisation`, or as measured."""
        shares = self.normalisation == "transductive" and len(norm_layers(self.network)) > len(self.kept.layers)
        return shares or self.history.transductive

    # What the outer loop asks.

    @property
    def current_normalisation(self) -> Normalisation:
        """`normalisation`, or `support` while training estimates the running statistics."""
        estimating = self.training and self.estimates_statistics and self.normalisation == "running"
        return (
            "support" if estimating and len(norm_layers(self.network)) > len(self.kept.layers) else self.normalisation
        )

    def claims_exact_gradient(self) -> bool:
        """Whether the first step should compare the meta-gradient with a finite difference."""
        return self.exact_gradient

    def first_batch(self, support_x: Nested) -> Nested:
        """The support inputs that the network sees together."""
        return support_x

    def training_outcome(self, episode: Episode) -> Outcome:
        """`meta_loss`, with any running statistics that follow from the support set."""
        outcome = self.meta_loss(episode)
        if self.current_normalisation == self.normalisation:
            return outcome
        with torch.no_grad():
            run_network(self.network, self.first_batch(episode.support_x), measured := Measured(self.kept.layers))
        return outcome._replace(state=measured.running_update(self) | dict(outcome.state))

    def ranking(self, data: EpisodicDataModule) -> tuple[str, dict[str, Direction]]:
        objective = self.objective or objective_named(data.objective)
        return self.monitor or objective.monitor, {**objective.directions, **self.directions}
