"""Transformer neural processes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from datamodules import InputError
from datamodules.sampling.nested import Nested
from fewshot.adaptation.task import Predictive
from fewshot.interfaces.plan import Footprint
from fewshot.learners.embedding import feature_size
from fewshot.learners.gaussian import GaussianLearner, normal_from_outputs, require_targets
from fewshot.networks.attention import attention_layers


class TNP(GaussianLearner):
    """A transformer neural process: every example is a token, and every token attends to the support set.

        a support token: A·f(xᵢ) + B·yᵢ + b        a query's token: A·f(x)
        (μ, σ) = head(the query's token after the last layer)

    Queries never attend to each other, and each gets a Gaussian of its own. That is the paper's TNP-D. Its code embeds
    (x, y) with one MLP and normalises after each layer. Here `network` embeds x, and normalisation comes first.

    Nguyen and Grover, "Transformer Neural Processes: Uncertainty-Aware Meta Learning via Sequence Modeling", 2022.

    Examples:
        >>> learner = fewshot.TNP(fewshot.MLP(1), outputs=1)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.predictive(x, y)(queries).stddev.shape
        torch.Size([10, 1])

    Args:
        network: f, a module that maps inputs to features.
        outputs: The number of targets. The command line takes it from the data.
        features: The size of the network's output, where the network does not state it.
        width: The size of a token.
        layers: Transformer layers.
        heads: Attention heads in each layer.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        outputs: int | None = None,
        features: int | None = None,
        width: int = 64,
        layers: int = 6,
        heads: int = 4,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        if not outputs:
            raise InputError("Set TNP's `outputs` to the number of regression targets.")
        self.outputs, self.heads = outputs, heads
        self.layers = attention_layers(layers, width, heads)
        self.read_input = nn.Linear(feature_size(network, features), width)
        self.read_target = nn.Linear(outputs, width)
        self.head = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, 2 * outputs)
        )

    def posterior(self, support_x: Nested, support_y: Tensor) -> Predictive:
        require_targets(self, self.outputs, support_y)
        embed = self.conditioned(support_x)
        support = self.read_input(embed.support_output.flatten(1)) + self.read_target(support_y)

        def predictive(query_x: Nested) -> Normal:
            tokens = torch.cat([support, self.read_input(embed(query_x).flatten(1))])
            for layer in self.layers:
                tokens = layer(tokens, len(support))
            return normal_from_outputs(self.head(tokens[len(support) :]))

        return predictive

    def footprint(self, training: bool) -> Footprint:
        layers = len(self.layers) if training else 1
        return super().footprint(training)._replace(values_per_pair=2 * self.heads * layers)
