"""The base of methods that fit a head on a network's features."""

from typing import Any

from torch import Tensor, nn

from datamodules import Episode, InputError
from datamodules.sampling.nested import Nested, concatenate
from fewshot.adaptation.backbone import declared_features
from fewshot.adaptation.forward import run_network
from fewshot.adaptation.normalisation import Measured, Normalisation, Running, norm_layers
from fewshot.adaptation.task import Outcome, Predictor, check_support
from fewshot.learners.base import MetaLearner


class EmbeddingLearner(MetaLearner):
    """Embeds with a network that all tasks share. Subclasses write `adapt_embedded`, on (N, D) features.

    Examples:
        >>> class NearestMean(fewshot.EmbeddingLearner):
        ...     def adapt_embedded(self, support, support_y):
        ...         return lambda queries: fewshot.cosines(queries, fewshot.class_means(support, support_y))

    Args:
        network: A module that maps inputs to features.
        normalisation: Under `running`, a training task's support and queries share one batch and update
            the stored statistics, and every prediction uses those. See `MetaLearner` for the others.
    """

    def __init__(self, network: nn.Module, *, normalisation: Normalisation = "running", **kwargs: Any) -> None:
        super().__init__(network, normalisation=normalisation, **kwargs)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "adapt" in vars(cls):
            raise TypeError(f"{cls.__name__} must override adapt_embedded, which training calls, and not adapt.")

    def adapt(self, support_x: Nested, support_y: Tensor) -> Predictor:
        check_support(support_x, support_y)
        embed = self.conditioned(support_x)
        head = self.adapt_embedded(embed.support_output.flatten(1), support_y)
        return lambda query_x: head(embed(query_x).flatten(1))

    def meta_loss(self, episode: Episode) -> Outcome:
        x, y, query_x, query_y = episode
        if self.normalisation == "running":
            features, state = self.training_features(concatenate([x, query_x]))
            support, queries = features.split([len(y), len(query_y)])
        else:
            embed, state = self.conditioned(x), {}
            support, queries = embed.support_output.flatten(1), embed(query_x).flatten(1)
        outcome = self.embedded_loss(Episode(support, y, queries, query_y))
        return outcome._replace(state=state | dict(outcome.state))

    def embedded_loss(self, episode: Episode) -> Outcome:
        """`meta_loss`, for an episode of features."""
        head = self.adapt_embedded(episode.support_x, episode.support_y)
        return self.query_outcome(head(episode.query_x), episode.query_y)

    def training_features(self, x: Nested) -> tuple[Tensor, dict[str, Tensor]]:
        """Features under the batch's own statistics, and the running statistics that follow from them."""
        measured = Measured(self.kept.layers)
        features = run_network(self.network, x, measured).flatten(1)
        return features, measured.running_update(self)

    def embed(self, x: Nested) -> Tensor:
        """Features under the stored statistics."""
        return run_network(self.network, x, Running()).flatten(1)

    def shared_embedding(self) -> Predictor | None:
        stored = self.normalisation == "running" or len(norm_layers(self.network)) == len(self.kept.layers)
        return self.embed if stored else None


def feature_size(network: nn.Module, features: int | None) -> int:
    """`features`, or else the size that the network declares."""
    if not (features := features or declared_features(network)):
        raise InputError("Set `features` to the size of the network's output.")
    return features
