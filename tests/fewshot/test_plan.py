"""Which runs are traced or compiled by default."""

import pytest

import datamodules
import fewshot
from fewshot.execution.batching import as_tensors
from fewshot.execution.plan import choose_plan
from tests.helpers import (
    Patterns,
    conv,
)


@pytest.mark.parametrize(
    ("method", "inner_steps", "mode"),
    [
        (fewshot.MAML, 5, "traced"),
        (fewshot.MAML, 6, "eager"),
        (fewshot.FOMAML, 6, "traced"),
        (fewshot.FOMAML, 150, "eager"),
    ],
)
def test_a_long_inner_loop_is_not_traced(method, inner_steps, mode):
    learner, batch = method(fewshot.MLP(1, 1), inner_steps=inner_steps), datamodules.Sinusoid().train_dataloader()[0]
    assert choose_plan(learner, lambda e: as_tensors(learner.meta_loss, e), batch, 200).mode == mode


def test_convolutions_are_not_compiled_unasked():
    learner, batch = fewshot.MAML(conv(3)), Patterns().train_dataloader()[0]
    assert choose_plan(learner, lambda e: as_tensors(learner.meta_loss, e), batch, 10**6).mode == "traced"


def test_only_a_long_run_of_known_code_is_traced_or_compiled():
    def mode(network, steps, compile=None):
        learner, batch = fewshot.MAML(network), datamodules.Sinusoid().train_dataloader()[0]
        return choose_plan(learner, lambda e: as_tensors(learner.meta_loss, e), batch, steps, None, compile).mode

    class Own(fewshot.MLP):
        pass

    assert [mode(fewshot.MLP(1, 1), n) for n in (10, 5000, 70000)] == ["eager", "traced", "compiled"]
    assert [mode(Own(1, 1), 70000), mode(Own(1, 1), 1, True), mode(fewshot.MLP(1, 1), 70000, False)] == [
        "eager",
        "compiled",
        "eager",
    ]
