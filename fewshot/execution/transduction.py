"""Measuring whether a query's prediction depends on the other queries."""

from collections.abc import Callable

import torch
from torch import nn

from datamodules import Episode
from datamodules.sampling import nested
from datamodules.sampling.nested import Nested
from fewshot.adaptation.gradients import seeded
from fewshot.adaptation.task import Predictor
from fewshot.execution.probing import abridged, on_either, probing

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


def mixes_queries(
    learner: nn.Module, adapt: Callable[[Nested, torch.Tensor], Predictor], episode: Episode, ways: int | None
) -> bool:
    """Whether the predictor that `adapt` gives on this episode lets queries inform each other."""

    def measure(episode: Episode) -> bool:
        queries = episode.query_x
        if nested.length(queries) < 2:
            queries = nested.take(nested.concatenate([queries, episode.support_x, episode.support_x]), slice(4))
        return mixes_rows(adapt(episode.support_x, episode.support_y), queries)

    with probing(learner, 1), torch.no_grad(), torch.autocast(episode.support_y.device.type, enabled=False):
        return on_either(measure, abridged(episode, ways), lambda: episode)
