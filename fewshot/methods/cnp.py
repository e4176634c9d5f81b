"""Conditional neural processes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from datamodules import InputError
from datamodules.errors import require_at_least
from datamodules.sampling.nested import Nested
from fewshot.adaptation.task import Predictive
from fewshot.learners.embedding import feature_size
from fewshot.learners.gaussian import GaussianLearner, normal_from_outputs, require_targets
from fewshot.networks.mlp import MLP


class CNP(GaussianLearner):
    """A conditional neural process: it sums up the support set in one vector, and decodes each query beside that.

        r = mean over the support set of encoder(f(xᵢ), yᵢ)
        (μ, σ) = decoder(f(x), r)

    It is the cheapest neural process. One vector holds little, so it underfits a large support set.

    Garnelo et al., "Conditional Neural Processes", 2018.

    Examples:
        >>> learner = fewshot.CNP(fewshot.MLP(1), outputs=1)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.predictive(x, y)(queries).stddev.shape
        torch.Size([10, 1])

    Args:
        network: f, a module that maps inputs to features.
        outputs: The number of targets. The command line takes it from the data.
        features: The size of the network's output, where the network does not state it.
        width: The size of r, and of the hidden layers.
        layers: Hidden layers in the encoder, and in the decoder.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        outputs: int | None = None,
        features: int | None = None,
        width: int = 128,
        layers: int = 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        if not outputs:
            raise InputError("Set CNP's `outputs` to the number of regression targets.")
        require_at_least(1, width=width, layers=layers)
        features, self.outputs = feature_size(network, features), outputs
        self.encoder = MLP(features + outputs, width, [width] * layers, "gelu")
        self.decoder = MLP(features + width, 2 * outputs, [width] * layers, "gelu")

    def posterior(self, support_x: Nested, support_y: Tensor) -> Predictive:
        require_targets(self, self.outputs, support_y)
        embed = self.conditioned(support_x)
        encoded = self.encoder(torch.cat([embed.support_output.flatten(1), support_y], 1))
        summary = encoded.sum(0) / max(1, len(encoded))

        def predictive(query_x: Nested) -> Normal:
            queries = embed(query_x).flatten(1)
            return normal_from_outputs(self.decoder(torch.cat([queries, summary.expand(queries.shape[0], -1)], 1)))

        return predictive
