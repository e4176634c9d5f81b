"""A learner adapted to one support set."""

from collections.abc import Callable, Iterable
from itertools import chain

import torch
from torch import Tensor

from datamodules import Draws, InputError
from datamodules.sampling import nested
from datamodules.sampling.nested import Nested
from fewshot.execution.transduction import mixes_rows
from fewshot.learners.base import MetaLearner
from fewshot.methods.matching import MatchingNetwork
from fewshot.networks.pretrained import Pretrained
from fewshot.recipes.blame import is_stock

MOST_HELD_OUT = 100


def untrained_learner(backbone: str) -> MetaLearner:
    """A pretrained backbone under the head that `scripts/choose_head.py` finds best on validation classes."""
    return MatchingNetwork(Pretrained(backbone, unit_length=True), temperature=0.05).eval()


class Adapted:
    """Where the learner has a shared embedding, each support example passes through it only once."""

    def __init__(self, learner: MetaLearner, support: Iterable[tuple[Nested, Tensor]]) -> None:
        self.learner = learner
        batches = (nested.place(batch, *learner.placement) for batch in support)
        #: The first support inputs, as the learner takes them.
        self.sample = nested.take((first := next(batches))[0], slice(8))
        embedding = learner.shared_embedding()
        with torch.no_grad():
            # This package's own methods mix queries only where their normalisation says so.
            measure = not is_stock(learner, ("fewshot.", "torch.nn.", "timm."))
            if embedding and measure and nested.length(self.sample) > 1 and mixes_rows(embedding, self.sample):
                embedding = None
            self._embed = embedding or (lambda x: x)
            self._adapt = learner.adapt_embedded if embedding else learner.adapt
            self._x, self._y = nested.concatenate([(self._embed(x), y) for x, y in chain([first], batches)])
            self._head = self._adapt(self._x, self._y)
            mixes = measure and len(self._y) > 1 and mixes_rows(self._head, nested.take(self._x, slice(8)))
        #: Whether a query's prediction depends on the others that come with it.
        self.transductive = learner.transductive or mixes

    def predict(self, queries: Tensor) -> Tensor:
        """Logits, or values in regression."""
        return self._head(self._embed(nested.place(queries, *self.learner.placement)))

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
            for i in [] if self.transductive else chosen:
                rest = torch.arange(len(y), device=y.device) != i
                right += int(self._adapt(nested.take(x, rest), y[rest])(nested.take(x, [i])).argmax() == y[i])
        return right, 0 if self.transductive else len(chosen)


def leave_one_out(learner: MetaLearner, support_x: Nested, support_y: Tensor) -> tuple[int, int]:
    """How many support examples the rest label rightly, and of how many: up to 100, and none if it is transductive."""
    if not learner.objective_for(support_y).classifies:
        raise InputError("Leave-one-out accuracy needs integer class labels.")
    return Adapted(learner, [(support_x, support_y)]).leave_one_out()


def require_finite(outputs: Tensor, name: Callable[[int], object]) -> Tensor:
    """`outputs`, unless one is NaN or infinite. `name` says which input a row is."""
    for row in (~outputs.isfinite()).reshape(len(outputs), -1).any(1).nonzero()[:1, 0].tolist():
        raise InputError(
            f"The prediction for {name(row)} is not a finite number, so nothing was written. Look for a vast value "
            "there or in the support set, or lower the inner rate if adapting has diverged."
        )
    return outputs
