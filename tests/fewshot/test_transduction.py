"""Whether queries inform each other is measured, and not taken on trust."""

import pytest
import torch.nn.functional as F
from torch import nn

import fewshot
from tests.fewshot.test_any_model import Apply
from tests.helpers import Patterns, trainer


class Centred(fewshot.Ridge):
    def adapt_embedded(self, support, support_y):
        predict = super().adapt_embedded(support, support_y)
        return lambda queries: predict(queries) - 0.05 * predict(queries).mean(0)


class SelfTaught(fewshot.ProtoNet):
    """It learns from the queries only where there are enough."""

    def adapt_embedded(self, support, support_y):
        predict = super().adapt_embedded(support, support_y)
        return lambda queries: predict(queries - (len(queries) > 5) * (queries.mean(0) - support.mean(0)))


@pytest.mark.parametrize(
    ("make", "mixes"),
    [
        (lambda: SelfTaught(nn.Linear(256, 4)), True),
        (lambda: Centred(nn.Linear(256, 4)), True),
        (lambda: fewshot.MAML(nn.Sequential(nn.Linear(256, 3), Apply(lambda x: x.cumsum(0)))), True),
        (lambda: fewshot.ProtoNet(nn.Sequential(nn.Linear(256, 3), Apply(lambda x: x / x.std(0)))), True),
        (lambda: fewshot.ProtoNet(nn.Sequential(nn.Linear(256, 3), Apply(F.dropout))), False),
    ],
)
def test_transduction_is_measured_and_stored(make, mixes, tmp_path):
    learner, data = make(), Patterns()
    learner.network.register_forward_pre_hook(lambda _, args: args[0].flatten(1))
    (fit := trainer(1, limit_val_batches=0)).fit(learner, data)
    fit.save_checkpoint(tmp_path / "a.ckpt")
    loaded = type(learner).load_from_checkpoint(tmp_path / "a.ckpt", network=learner.network)
    assert learner.transductive == loaded.transductive == mixes
    if mixes:  # No embedding is then shared between episodes.
        trainer().test(learner, data, verbose=False)
        x, y, queries, labels = data.episode("test", 3)
        assert learner.scores.values["loss"][3, -1] == pytest.approx(
            F.cross_entropy(learner.adapt(x, y)(queries), labels).item(), rel=1e-4
        )
        assert fewshot.leave_one_out(learner, x, y) == (0, 0)
