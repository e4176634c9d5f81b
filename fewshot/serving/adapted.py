"""A learner adapted to one support set."""

from collections.abc import Iterable

import torch
from torch import Tensor

from datamodules import Draws
from fewshot.learner import MetaLearner
from fewshot.methods.matching import MatchingNetwork
from fewshot.networks.pretrained import Pretrained

MOST_HELD_OUT = 100


def untrained_learner(backbone: str) -> MetaLearner:
    """A pretrained backbone under the head that `scripts/choose_head.py` finds best on validation classes."""
    return MatchingNetwork(Pretrained(backbone, unit_length=True), temperature=0.05).eval()


class Adapted:
    """Where the learner has a shared embedding, each support example passes through it only once."""

    def __init__(self, learner: MetaLearner, support: Iterable[tuple[Tensor, Tensor]]) -> None:
        self.learner = learner
        embedding = learner.shared_embedding()
        self._embed = embedding or (lambda x: x)
        self._adapt = learner.adapt_embedded if embedding else learner.adapt
        with torch.no_grad():
            batches = [(self._embed(self._placed(x)), self._placed(y)) for x, y in support]
            self._x, self._y = map(torch.cat, zip(*batches, strict=True))
            self._head = self._adapt(self._x, self._y)

    def _placed(self, x: Tensor) -> Tensor:
        return x.to(*self.learner.placement) if x.is_floating_point() else x.to(self.learner.device)

    def predict(self, queries: Tensor) -> Tensor:
        """Logits, or values in regression."""
        return self._head(self._embed(self._placed(queries)))

    __call__ = torch.no_grad()(predict)

    def leave_one_out(self) -> tuple[int, int]:
        """How many held-out support examples are labelled rightly by the rest, and of how many.

        Only an example whose class has another can be held out.
        """
        x, y = self._x, self._y
        eligible = (y.bincount()[y] > 1).nonzero()[:, 0].cpu()
        chosen = eligible[Draws(0, "held out", [0]).permutation(len(eligible))[0][:MOST_HELD_OUT]].tolist()
        right = 0
        with torch.no_grad():
            for i in [] if self.learner.transductive else chosen:
                rest = torch.arange(len(y), device=y.device) != i
                right += int(self._adapt(x[rest], y[rest])(x[i, None]).argmax() == y[i])
        return right, 0 if self.learner.transductive else len(chosen)
