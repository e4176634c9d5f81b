"""α-TIM."""

from typing import Any

from torch import Tensor, nn

from datamodules.errors import require_at_least
from fewshot.methods.transductive.tim import TIM


class AlphaTIM(TIM):
    """TIM with Tsallis's entropy, which minds less when the classes have unequal shares of the queries.

        H(p) = (1 − Σ p_k^α) / (α − 1)

    The authors raise α with the shots, to 7 at five. Here it is one setting.

    Veilleux, Boudiaf, Piantanida and Ben Ayed, "Realistic Evaluation of Transductive Few-Shot Learning", 2021.

    Examples:
        >>> learner = fewshot.AlphaTIM(fewshot.MLP(40))
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A trained module that maps inputs to features.
        alpha: α, above 1. Towards 1, the entropy is TIM's.
        support_weight: λ.
        certainty_weight: γ.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        alpha: float = 2.0,
        support_weight: float = 1.0,
        certainty_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, support_weight=support_weight, certainty_weight=certainty_weight, **kwargs)
        require_at_least(1 + 1e-6, alpha=alpha)
        self.alpha = alpha

    def entropy(self, log_p: Tensor) -> Tensor:
        return (1 - (self.alpha * log_p).exp().sum(0)) / (self.alpha - 1)
