"""MAML++."""

from itertools import islice
from typing import Any

import torch
from torch import nn

from datamodules import Episode
from datamodules.errors import require_at_least
from fewshot.adaptation.task import Outcome, Weights
from fewshot.methods.maml import MAML


class MAMLPlusPlus(MAML):
    """MAML with a rate for each tensor and step, batch-norm weights for each step, and a loss at each step.

        θᵢ = θᵢ₋₁ − αᵢ·∇L_support(θᵢ₋₁; γᵢ₋₁, βᵢ₋₁)
        L  = Σᵢ vᵢ·L_query(θᵢ; γᵢ, βᵢ)

    The vᵢ start equal. Those of the earlier steps fall linearly to 0.03/k, and the last takes the rest.
    Steps past `inner_steps` reuse the last step's rates and normalisation.

    The authors' code can train to first order at the start, and keeps running statistics for each step. Here every
    step is of second order, and `normalisation` says where statistics come from.

    Antoniou, Edwards and Storkey, "How to Train Your MAML", 2019.

    Examples:
        >>> learner = fewshot.MAMLPlusPlus(fewshot.MLP(1, 1), inner_steps=3)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: A module with one output per way, or per regression target.
        inner_steps: Adaptation steps in training, k.
        anneal: The fraction of the run over which the loss moves to the last step.
        adapt_norm: Adapt one set of batch-norm weights, rather than learn a set for each step.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        inner_steps: int = 5,
        anneal: float = 0.1,
        adapt_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, inner_steps=inner_steps, adapt_norm=adapt_norm, **kwargs)
        require_at_least(1, inner_steps=inner_steps)
        require_at_least(1e-9, anneal=anneal)
        self.anneal = anneal
        adapting = self.adaptable_weights()
        norms = {name: w.detach() for name, w in self.initial_weights().items() if name not in adapting}
        self.norm_names = list(norms)
        self.rates = nn.Parameter(torch.full((inner_steps, len(adapting)), float(self.inner_lr)))
        # Offsets from the network's own weights, which a pretrained backbone may yet replace.
        self.norm_offsets = nn.ParameterList(w.new_zeros(inner_steps, *w.shape) for w in norms.values())

    def update(self, weights: Weights, gradients: Weights, step: int) -> Weights:
        step, initial = min(step, self.inner_steps - 1), self.initial_weights()
        norms = {n: initial[n] + offset[step] for n, offset in zip(self.norm_names, self.norm_offsets, strict=True)}
        rates = dict(zip(self.adaptable_weights(), self.rates[step], strict=True))
        return norms | {name: weights[name] - rates[name] * g for name, g in gradients.items()}

    def idle_options(self) -> dict[str, str]:
        return super().idle_options() | ({} if self.inner_steps > 1 else {"anneal": "there is only one step"})

    def meta_loss(self, episode: Episode) -> Outcome:
        predictors = islice(self.adapt_steps(episode.support_x, episode.support_y), 1, None)
        *earlier, final = (self.query_outcome(p(episode.query_x), episode.query_y) for p in predictors)
        share = (1 - self.progress / self.anneal).clamp(min=0.03) / self.steps
        return final._replace(loss=final.loss + share * sum(step.loss - final.loss for step in earlier))
