"""Measuring whether a query's prediction depends on the other queries."""

import torch

from datamodules import Batch, Episode
from datamodules.sampling import nested
from datamodules.sampling.nested import Nested
from fewshot.adaptation.gradients import seeded
from fewshot.adaptation.probing import abridged, on_either, probing
from fewshot.adaptation.task import Predictor, running
from fewshot.interfaces.method import Method

_TOLERANCE = 1e-4


def mixes_rows(function: Predictor, x: Nested) -> bool:
    """Whether some rows' outputs change when the other rows do. Positions and shapes stay, and so does rounding."""
    rows, device = torch.arange(nested.length(x)), nested.tensors(x)[0].device

    def output(chosen: torch.Tensor) -> torch.Tensor:
        with seeded(0, device):
            return function(nested.take(x, chosen)).nan_to_num(0, 0, 0)

    together = output(rows)
    for kept in (0, 1):
        stays = rows % 2 == kept
        change = (output(torch.where(stays, rows, kept)) - together)[stays]
        if change.norm() > _TOLERANCE * together[stays].norm():
            return True
    return False


def note_transduction(learner: Method, episodes: Episode, batch: Batch) -> bool:
    """Measure a `MetaLearner`, and have it remember any mixing that `normalisation` does not explain."""
    mixes = _mixes_queries(learner, episodes, batch.ways, batch.objective)
    learner.history.transductive |= mixes and not learner.transductive
    return mixes


def _mixes_queries(learner: Method, episodes: Episode, ways: int | None, objective: str | None) -> bool:
    """Whether the learner, as it evaluates, lets queries inform each other in any of these stacked episodes.

    A network mixes whatever it is given, so a few examples show it. A user's own method may do so only on some
    episodes, as by labelling the queries that it is sure of, and is tried on whole ones.
    """

    def mixes(episode: Episode) -> bool:
        queries = episode.query_x
        if nested.length(queries) < 2:
            queries = nested.take(nested.concatenate([queries, episode.support_x, episode.support_x]), slice(4))
        return mixes_rows(learner.adapt(episode.support_x, episode.support_y), queries)

    device, first = episodes.support_y.device, episodes.select(0)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        running(device, ways, objective=objective),
    ):
        with probing(learner, 1):  # It puts back each layer's mode too.
            learner.eval()
            if on_either(mixes, abridged(first, ways), lambda: first):
                return True
        with probing(learner):
            learner.eval()
            whole = () if type(learner).__module__.startswith("fewshot.") else range(len(episodes.support_y))
            return any(mixes(episodes.select(i)) for i in whole)
