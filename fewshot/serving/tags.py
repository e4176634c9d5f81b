"""The head for inputs that have any number of tags."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewshot.serving.head import minimised
from fewshot.serving.held_out import HeldOut

# These were chosen on half of NLU++'s banking folds. The weights are those of `_evidence`, with names last.
_RIDGE, _USUAL_WEIGHTS, _MOST_PAIRS = 0.4, [-0.7, 1.3, 1.5, 1.0, 0.6], 200_000


class TagHead:
    """Ridge regression on each tag's indicator, turned into a logit by one logistic model that all tags share.

    That model is fitted to the examples' leave-one-out scores, so a rare tag borrows its calibration from the others.

    Args:
        y: (examples, tags), of 0 and 1.
        names: A vector for each tag, from `Encoder.of_names`.

    Attributes:
        threshold: The probability from which a tag is given. Half the best F1 is the one that achieves it.
    """

    transductive = False

    def __init__(self, x: Tensor, y: Tensor, names: Tensor | None = None) -> None:
        dtype, x, y = x.dtype, x.double(), y.double()
        self.centre = x.mean(0)
        scale = (x - self.centre).square().sum(1).mean().sqrt().clamp_min(1e-12)
        z = (x - self.centre) / scale
        left, singular, right = torch.linalg.svd(z, full_matrices=False)
        self.rates = (y.sum(0) + 0.5) / (len(y) + 1)
        self.slopes = right.T @ ((singular / (singular**2 + _RIDGE))[:, None] * (left.T @ (y - y.mean(0)))) / scale
        self.means = y.mean(0)
        leverage = left.square() @ (singular**2 / (singular**2 + _RIDGE)) + 1 / len(y)
        residuals = y - (x - self.centre) @ self.slopes - self.means
        left_out = y - residuals / (1 - leverage).clamp_min(1e-6)[:, None]
        self.spreads = left_out.std(0).clamp_min(0.02)
        self.directions = torch.zeros_like(self.slopes) if names is None else names.T.to(x)
        self.directions = self.directions / ((x - self.centre) @ self.directions).std(0).clamp_min(1e-6)
        rows = torch.arange(len(y))[:: 1 + y.numel() // _MOST_PAIRS]
        evidence, truth = self._evidence(x[rows], left_out[rows]).cpu(), y[rows].cpu()
        usual = torch.tensor(_USUAL_WEIGHTS, dtype=torch.float64)

        def loss(change: Tensor) -> Tensor:
            errors = F.binary_cross_entropy_with_logits(evidence @ (usual + change), truth, reduction="sum")
            return errors + change @ change / 2

        self.weights = (usual + minimised(loss, len(usual))).to(x)
        self.held_out = HeldOut(rows, (evidence @ self.weights.cpu()).to(dtype))
        self.threshold = min(0.5, max(0.25, micro_f1(self.held_out.outputs.sigmoid() > 0.35, truth > 0) / 2))

    def _evidence(self, x: Tensor, scores: Tensor) -> Tensor:
        """(inputs, tags, 5): 1, the tag's log odds, its score as it is and standardised, and the cosine to its name."""
        parts = torch.ones_like(scores), self.rates.logit(), scores, (scores - self.rates) / self.spreads
        return torch.stack(torch.broadcast_tensors(*parts, (x - self.centre) @ self.directions), 2)

    def __call__(self, queries: Tensor) -> Tensor:
        x = queries.double()
        return (self._evidence(x, (x - self.centre) @ self.slopes + self.means) @ self.weights).to(queries.dtype)


def micro_f1(chosen: Tensor, true: Tensor) -> float:
    return (2 * (chosen & true).sum() / (chosen.sum() + true.sum()).clamp(min=1)).item()
