"""Matching networks."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from datamodules.errors import require_at_least, require_at_most, require_one_of
from fewshot.adaptation.task import Predictor, cosines, count_ways, squared_distances
from fewshot.interfaces.plan import Footprint
from fewshot.learners.embedding import EmbeddingLearner, feature_size


class MatchingNetwork(EmbeddingLearner):
    """Classifies by attention over the support examples.

        aᵢ(x) = softmaxᵢ(similarity(f(x), g(xᵢ)) / τ)
        P(k | x) = Σ aᵢ(x) over the support examples of class k

    The logits are log P. With full context embeddings, g adds a bidirectional LSTM's reading of the
    support set, and f is refined by an LSTM that attends to g; the order of the support set then matters.

    Vinyals, Blundell, Lillicrap, Kavukcuoglu and Wierstra, "Matching Networks for One Shot Learning", 2016.

    Examples:
        >>> learner = fewshot.MatchingNetwork(fewshot.MLP(40), full_context=True)
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A module that maps inputs to features.
        distance: The similarity is the cosine, or minus the squared Euclidean distance.
        temperature: τ. Cosines span only [−1, 1], so they need a small one to give a sharp attention.
        full_context: Whether embeddings depend on the whole support set.
        context_steps: How often the query's LSTM attends to the support set.
        features: The size of the network's output, where the network does not state it.
    """

    regresses = False

    def __init__(
        self,
        network: nn.Module,
        *,
        distance: Literal["cosine", "euclidean"] = "cosine",
        temperature: float = 0.1,
        full_context: bool = False,
        context_steps: int = 3,
        features: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        require_one_of(("cosine", "euclidean"), distance=distance)
        require_at_least(1e-9, temperature=temperature)
        require_at_least(1, context_steps=context_steps)
        require_at_most(1000, context_steps=context_steps)
        self.distance, self.temperature = distance, temperature
        self.context = _FullContext(feature_size(network, features), context_steps) if full_context else None

    def footprint(self, training: bool) -> Footprint:
        return super().footprint(training)._replace(values_per_pair=3)

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        keys = self.context.read_support(support) if self.context else support
        ways = count_ways(support_y)

        def predict(queries: Tensor) -> Tensor:
            queries = self.context.refine_queries(queries, keys) if self.context else queries
            log_attention = (self._similarity(queries, keys) / self.temperature).log_softmax(1)
            return _logsumexp_by_class(log_attention, support_y.long(), ways)

        return predict

    def idle_options(self) -> dict[str, str]:
        idle = () if self.context else ("context_steps", "features")
        return super().idle_options() | dict.fromkeys(idle, "full_context is off")

    def _similarity(self, queries: Tensor, keys: Tensor) -> Tensor:
        if self.distance == "cosine":
            return cosines(queries, keys)
        return -squared_distances(queries, keys)


def _logsumexp_by_class(values: Tensor, labels: Tensor, ways: int) -> Tensor:
    """(queries, support) → (queries, ways), in memory that is linear in the first."""
    index, zeros = labels.expand_as(values), values.new_zeros(values.shape[0], ways)
    # Each class's own largest value, since a shared one would let far classes underflow.
    peaks = (zeros - torch.inf).scatter_reduce(1, index, values.detach(), "amax")
    return peaks + zeros.scatter_add(1, index, (values - peaks.gather(1, index)).exp()).log()


class _FullContext(nn.Module):
    def __init__(self, features: int, steps: int) -> None:
        super().__init__()
        self.support_lstm = nn.LSTM(features, features, bidirectional=True)
        self.query_lstm = nn.LSTMCell(2 * features, features)
        self.steps = steps

    def read_support(self, support: Tensor) -> Tensor:
        forward, backward = self.support_lstm(support)[0].chunk(2, dim=1)
        return support + forward + backward

    def refine_queries(self, queries: Tensor, keys: Tensor) -> Tensor:
        reading, state = keys.mean(0).expand_as(queries), None
        for _ in range(self.steps):
            state = self.query_lstm(torch.cat([queries, reading], dim=1), state)
            refined = queries + state[0]
            reading = (refined @ keys.T).softmax(1) @ keys
        return refined
