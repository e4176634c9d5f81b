"""Class names as evidence, beside the examples or in place of them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fewshot.serving.copies import Copies
from fewshot.serving.head import Calibration, DiscriminantEnsemble, Head, fit_weights, most_probable
from fewshot.serving.held_out import HeldOut

# These were chosen on Banking77's and CIFAR-100's training sets, and CLINC150's validation set.
_SHARPNESS, _SHARPEST = 20.0, 120.0
# Names of texts, with no example beside them, are less sure than their cosines suggest.
_ALONE = 0.7
_SHARE_OF_COSINES = {"text": 0.15, "image": 0.55}
_SPREAD_OF_WEIGHTS, _LEAST_TRUST = 0.5, 0.15
# What share of the names may be wrong or empty, with the prior chance of each.
_WRONG_SHARES = {0.03: 0.5, 0.2: 0.1, 0.4: 0.05, 0.6: 0.05, 0.8: 0.05, 1.0: 0.25}
_SHORTEST_WORD = 3


def _words(label: object) -> str:
    return re.sub(r"[_\-/.\s]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(label))).strip()


def plain_name(label: object) -> str:
    """The same for `card_arrival`, `cardArrival` and `Card arrival`."""
    return _words(label).casefold() if _has_word(str(label)) else str(label)


def spelled_out(labels: Sequence[object], descriptions: Mapping[Any, str]) -> list[str] | None:
    """`card_arrival` and `cardArrival` as words, each with its description. `None` for codes, such as B2."""
    names, descriptions = [], {plain_name(label): text for label, text in descriptions.items()}
    for label in map(str, labels):
        words, description = _words(label), descriptions.get(plain_name(label))
        name = words or label.strip() or "none"  # pandas' `get_dummies` gives an empty cell a tag with no name.
        names.append(f"{words}: {description}" if description and _has_word(words) else description or name)
    return names if 2 * sum(map(_has_word, names)) > len(names) else None


def _has_word(name: str) -> bool:
    return bool(re.search(rf"[^\W\d_]{{{_SHORTEST_WORD}}}|[^\W\d_\x00-\x7f]", name)) or name.lower() == "no"


def sharpened(names: Tensor) -> Tensor:
    """The names' vectors, scaled so that their products with an input are logits. Some models crowd all cosines."""
    unit, count = F.normalize(names), len(names)
    alike = (unit.sum(0).square().sum() - count) / (count * (count - 1))
    return names * min(_SHARPEST, _SHARPNESS / max(1e-3, 1 - alike.item()))


def trust_in(names: Tensor, x: Tensor, y: Tensor) -> float:
    """From 0 to 1: the expected share of the names that describe their classes, given how well they label `x`."""
    if not len(y):
        return 1.0
    own = (x @ sharpened(names).T).double().log_softmax(1).gather(1, y[:, None]).exp().cpu()
    wrong, prior = torch.tensor(list(_WRONG_SHARES.items()), dtype=torch.float64).T
    # Names that are all alike would explain the labels no worse than chance, and must not keep the prior's trust.
    likelihood = ((1 - wrong) * own + wrong * 1.2 / len(names)).log().sum(0)
    return min(1.0, ((likelihood + prior.log()).softmax(0) @ (1 - wrong)).item() / 0.8)


def worth_using(names: Tensor, x: Tensor, y: Tensor) -> bool:
    """Whether the examples bear the names out, or some class has nothing else."""
    return len(y.unique()) < len(names) or trust_in(names, x, y) >= _LEAST_TRUST


class NamedHead:
    """Logits that are a weighted sum of three kinds. Held-out examples set the weights, and else `trust_in` does.

    The kinds are a head that has each name as one more example, the cosine to each name, and the head of the examples
    alone. The last drops out if some class has no example.

    Args:
        names: A vector for each class, from `Encoder.of_names`.
        kind: That of the inputs. Images and their names lie apart, so those names are first moved to the images.
    """

    transductive = False

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        names: Tensor,
        kind: str,
        calibration: Calibration | None = None,
        copies: Copies | None = None,
    ) -> None:
        self.names, self.directions = names, sharpened(names)
        unseen = 1 - len(y.unique()) / len(names)
        points = 0.8 * names + (x - 0.8 * names[y]).mean(0) if kind == "image" and len(y) else names
        every = torch.cat([x, points]), torch.cat([y, torch.arange(len(names)).to(y)])
        self.ensemble = DiscriminantEnsemble(*every)
        self.plain = None if unseen else Head(x, y, calibration, copies, kind)
        self.held_out = HeldOut(y[:0].cpu(), torch.empty(0, len(names)))
        if calibration is None:
            rows, scores = self.ensemble.held_out(*every, copies, fixed=len(names)) if len(y) else self.held_out
            truth = y.cpu()[rows]
            weights = fit_weights(scores if len(rows) else self.held_out.outputs, truth)
            cosines = _SHARE_OF_COSINES.get(kind, _SHARE_OF_COSINES["text"])
            cosines += (1 - cosines) * unseen**2
            trust = 1.0 if unseen else trust_in(names, x, y)
            mixture = torch.tensor([trust * (1 - cosines), trust * cosines, 1 - trust])
            if kind != "image" and not len(y):
                mixture *= _ALONE
            if len(rows):
                named = scores @ weights.to(scores)
                plain = self.plain.held_out.outputs if self.plain else torch.zeros_like(named)
                kinds = torch.stack([named, (x[rows] @ self.directions.T).cpu(), plain], 2)
                usual = mixture + 0.05
                mixture = most_probable(kinds, truth, lambda z: usual * (_SPREAD_OF_WEIGHTS * z).exp(), len(usual))
                self.held_out = HeldOut(rows, kinds @ mixture.to(kinds))
            own = self.plain.calibration if self.plain else Calibration(weights)
            calibration = own._replace(named_weights=weights, mixture=mixture)
        assert calibration.named_weights is not None and calibration.mixture is not None
        self.calibration, self._weights = calibration, calibration.named_weights.to(x)
        self._mixture = calibration.mixture.tolist()

    def __call__(self, queries: Tensor) -> Tensor:
        named, cosines, plain = self._mixture
        logits = named * self.ensemble(queries) @ self._weights + cosines * queries @ self.directions.T
        return logits + plain * self.plain(queries) if self.plain else logits
