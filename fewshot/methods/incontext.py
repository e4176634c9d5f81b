"""In-context learning: a transformer that reads the support set."""

from typing import Any

from torch import Tensor, nn

from datamodules import InputError
from datamodules.errors import require_at_least
from fewshot.adaptation.task import Predictor, check_ways
from fewshot.interfaces.plan import Footprint
from fewshot.learners.embedding import EmbeddingLearner, feature_size
from fewshot.networks.attention import attention_layers


class InContext(EmbeddingLearner):
    """Predicts in one forward pass, with no weight update.

        support tokens:  sᵢ = A·f(xᵢ) + B·yᵢ,   sᵢ ← layer(sᵢ, attending to s)
        a query's token: q  = A·f(x),           q  ← layer(q, attending to s)
        prediction = C·q

    Tokens have no positions, so the support set's order does not matter. Queries attend to the support
    set alone, never to each other.

    After Mishra et al., "A Simple Neural Attentive Meta-Learner", 2018, with the attention mask of
    Müller et al., "Transformers Can Do Bayesian Inference", 2022.

    Examples:
        >>> learner = fewshot.InContext(fewshot.MLP(1), outputs=1)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: A module that maps inputs to features.
        outputs: The ways, or the regression targets. The command line takes them from the data.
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
        layers: int = 2,
        heads: int = 4,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        if not outputs:
            raise InputError("Set InContext's `outputs` to the ways, or to the number of regression targets.")
        require_at_least(1, width=width)
        self.heads = heads
        self.read_input = nn.Linear(feature_size(network, features), width)
        self.read_target = nn.Linear(outputs, width)
        self.layers = attention_layers(layers, width, heads)
        self.write = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def footprint(self, training: bool) -> Footprint:
        return super().footprint(training)._replace(values_per_pair=2 * self.heads)

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        objective = self.objective_for(support_y)
        outputs = objective.as_outputs(support_y, support.dtype)
        targets = outputs.reshape(len(support), -1)
        if objective.classifies:
            check_ways("InContext", self.read_target.in_features, targets.shape[1])
        contexts = [self.read_input(support) + self.read_target(targets)]
        for layer in self.layers[:-1]:
            contexts.append(layer(contexts[-1], contexts[-1]))

        def predict(queries: Tensor) -> Tensor:
            tokens = self.read_input(queries)
            for layer, context in zip(self.layers, contexts, strict=True):
                tokens = layer(tokens, context)
            return self.write(tokens).view(tokens.shape[0], *outputs.shape[1:])

        return predict
