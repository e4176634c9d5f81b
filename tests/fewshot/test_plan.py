"""Which runs are traced or compiled by default, and what becomes of a plan that is asked for."""

import lightning
import pytest
import torch
import torch._inductor.config
from torch import nn
from torch.testing import assert_close

import datamodules
import fewshot
from fewshot.execution import batching, choice
from tests.helpers import Patterns, conv, trainer


@pytest.fixture
def compiled(monkeypatch):
    """Stops at the trace, to spare the compiler's time, and lists whether each capture was to be compiled."""
    asked, capture = [], batching.capture
    monkeypatch.setattr(batching, "capture", lambda f, x, compile: asked.append(compile) or capture(f, x, False))
    return asked


def mode(learner, steps, data=None):
    batch = (data or datamodules.Sinusoid()).train_dataloader()[0]
    return choice.choose_step(learner, learner.meta_loss, batch, steps, choice.PlanRequest.of(learner)).plan.mode


@pytest.mark.parametrize(
    ("method", "inner_steps", "expected"),
    [
        (fewshot.MAML, 5, "traced"),
        (fewshot.MAML, 6, "eager"),
        (fewshot.FOMAML, 6, "traced"),
        (fewshot.FOMAML, 150, "eager"),
    ],
)
def test_a_long_inner_loop_is_not_traced(method, inner_steps, expected):
    assert mode(method(fewshot.MLP(1, 1), inner_steps=inner_steps), 200) == expected


def test_convolutions_are_not_compiled_unasked():
    assert mode(fewshot.MAML(conv(3)), 10**6, Patterns()) == "traced"


def test_only_a_long_run_of_known_code_is_traced_or_compiled(compiled):
    class Own(fewshot.MLP):
        def forward(self, x):
            return super().forward(x)

    assert [mode(fewshot.MAML(fewshot.MLP(1, 1)), n) for n in (10, 5000, 70000)] == ["eager", "traced", "compiled"]
    assert (
        mode(fewshot.MAML(Own(1, 1)), 70000) == mode(fewshot.MAML(fewshot.MLP(1, 1), compile=False), 70000) == "eager"
    )
    assert mode(fewshot.MAML(Own(1, 1), compile=True), 1) == "compiled"
    patched = fewshot.MAML(fewshot.MLP(1, 1))
    patched.loss = lambda predictions, targets: (predictions - targets).abs().mean()
    assert mode(patched, 70000) == "eager"


def test_with_no_compiler_a_default_run_is_traced_and_a_wish_to_compile_is_refused():
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        with pytest.warns(match="runs as a trace"):
            assert mode(fewshot.MAML(fewshot.MLP(1, 1)), 70000) == "traced"
        with pytest.raises(fewshot.InputError, match="cannot be compiled"):
            mode(fewshot.MAML(fewshot.MLP(1, 1), compile=True), 1)


class Then(nn.Linear):
    def __init__(self, function):
        super().__init__(1, 1)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


@pytest.mark.parametrize("function", [lambda y: y if y.sum() > 0 else -y, lambda y: y * y.detach().tolist()[0][0]])
def test_a_wish_that_the_network_cannot_meet_is_refused(function, compiled):
    for wish, message in ({"compile": True}, "cannot be compiled"), ({"tasks_per_chunk": 4}, "cannot run together"):
        with pytest.raises(fewshot.InputError, match=message):
            trainer(1).fit(fewshot.MAML(Then(function), **wish), datamodules.Sinusoid())


def test_a_wish_to_compile_holds_through_dropout_and_a_changed_setting(compiled):
    class Slower(lightning.Callback):
        def on_train_batch_start(self, trainer, learner, batch, index):
            learner.inner_lr = 0.01 if index < 2 else 0.005

    states = []
    for compile in (True, False):
        torch.manual_seed(0)
        learner = fewshot.MAML(nn.Sequential(nn.Linear(1, 8), nn.Dropout(), nn.Linear(8, 1)), compile=compile)
        trainer(4, callbacks=[Slower()]).fit(learner, datamodules.Sinusoid(tasks_per_step=2, val_episodes=1))
        states.append(learner.state_dict())
    assert compiled == [True, True]
    assert_close(*states)
