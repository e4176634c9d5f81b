"""The outer step under a stock Trainer: accumulation, clipping, schedules and epochs."""

import lightning
import pytest
import torch
import torch._inductor.config
from torch.testing import assert_close

import datamodules
import fewshot
from tests.helpers import (
    METHODS,
    Patterns,
    conv,
    flat,
    patterns_for,
    trainer,
)


@pytest.mark.parametrize("name", ["maml", "protonet", "reptile-adam"])
def test_accumulating_batches_equals_one_large_batch(name):
    states = []
    for tasks, batches in ((4, 1), (2, 2)):
        torch.manual_seed(0)
        learner = METHODS[name](conv)
        options = {"accumulate_grad_batches": batches, "gradient_clip_val": 0.1, "precision": "64-true"}
        trainer(2, **options).fit(learner, patterns_for(learner, tasks_per_step=tasks))
        states.append(learner.state_dict())
    assert_close(*states)


def test_clipping_bounds_the_step():
    learner = fewshot.MAML(fewshot.MLP(1, 1), optimizer="sgd", lr=1.0)
    before = flat(learner.parameters())
    trainer(1, gradient_clip_val=0.01).fit(learner, datamodules.Sinusoid())
    assert (flat(learner.parameters()) - before).norm() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        ("cosine", lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 10)),
        ("linear", lambda o: torch.optim.lr_scheduler.LinearLR(o, 1.0, 0.0, 10)),
        ("halving", lambda o: torch.optim.lr_scheduler.StepLR(o, 3, 0.5)),
    ],
)
def test_schedules_equal_torchs(schedule, reference):
    class Follow(lightning.Callback):
        def on_before_optimizer_step(self, trainer, learner, optimizer):
            rates.append((optimizer.param_groups[0]["lr"], scheduler.get_last_lr()[0]))
            scheduler.optimizer.step()
            scheduler.step()

    rates, scheduler = [], reference(torch.optim.SGD([torch.zeros(1)], 0.003))
    learner = fewshot.MAML(fewshot.MLP(1, 1), lr=0.003, schedule=schedule, halve_every=3)
    trainer(10, callbacks=[Follow()], limit_val_batches=0).fit(learner, datamodules.Sinusoid())
    ours, theirs = zip(*rates, strict=True)
    assert len(ours) == 10 and ours == pytest.approx(theirs)


def test_a_stock_trainer_counting_epochs_never_repeats_an_episode_or_reads_the_test_split(tmp_path):
    seen, data = [], Patterns(tasks_per_step=2)

    class Watch(lightning.Callback):
        def on_train_batch_start(self, trainer, learner, batch, index):
            seen.extend(batch.indices)

    stock = lightning.Trainer(max_epochs=2, limit_train_batches=3, callbacks=[Watch()], default_root_dir=tmp_path)
    stock.fit(fewshot.MAML(conv(3)), data)
    assert seen == list(range(12)) and "test" not in data._loaded
    assert {
        "val/loss",
        "val/accuracy",
        "val/loss_before",
        "val/accuracy_before",
    } <= stock.callback_metrics.keys()


def test_accuracy_before_adapting_is_chance_even_on_training_classes():
    learner = fewshot.MAML(fewshot.MLP(40, 5), lr=0.01, inner_lr=0.1)
    data = datamodules.Subspace(classes=6, shots=3, queries=5, test_episodes=400)
    data.load = lambda split: datamodules.Subspace(classes=6).load("train")
    trainer(80).fit(learner, data)
    [scores] = trainer().test(learner, data, verbose=False)
    assert scores["test/accuracy_before"] == pytest.approx(0.2, abs=0.03) and scores["test/accuracy"] > 0.5
