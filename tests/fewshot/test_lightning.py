"""What Lightning's users expect of any LightningModule."""

import copy
import csv
import functools
from pathlib import Path

import lightning
import pytest
import torch
import yaml
from lightning.pytorch import callbacks, loggers, tuner
from torch import nn
from torch.testing import assert_close

import datamodules
import fewshot
from tests.helpers import Patterns, conv, flat, trainer

pytestmark = pytest.mark.filterwarnings("ignore")


def waves(**options):
    return datamodules.Sinusoid(**{"tasks_per_step": 2, "val_episodes": 2, "test_episodes": 3} | options)


class Watch(lightning.Callback):
    def __init__(self):
        self.rates, self.episodes = [], []

    def on_train_batch_start(self, trainer, learner, batch, index):
        self.episodes += batch.indices

    def on_before_optimizer_step(self, trainer, learner, optimizer):
        self.rates.append([group["lr"] for group in optimizer.param_groups])


@pytest.mark.parametrize(
    ("schedule", "scheduler", "factors"),
    [("constant", False, [1] * 4), ("linear", False, [1, 0.75, 0.5, 0.25]), ("cosine", True, [1, 0.1, 0.01, 0.001])],
)
def test_an_own_optimiser_keeps_each_groups_rate(schedule, scheduler, factors):
    class Own(fewshot.MAML):
        def configure_optimizers(self):
            groups = [
                {"params": self.network.body.parameters()},
                {"params": self.network.head.parameters(), "lr": 0.02},
            ]
            optimizer = torch.optim.RMSprop(groups, lr=0.003)
            steps = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1), "interval": "step"}
            return ([optimizer], [steps]) if scheduler else optimizer

    trainer(4, callbacks=[watch := Watch()]).fit(Own(fewshot.MLP(1, 1), schedule=schedule), waves())
    assert_close(watch.rates, [[0.003 * factor, 0.02 * factor] for factor in factors])


@pytest.mark.parametrize(
    ("optimizer", "schedule"),
    [
        (
            {"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.5}},
            {"class_path": "torch.optim.lr_scheduler.StepLR", "init_args": {"step_size": 2}},
        ),
        (functools.partial(torch.optim.SGD, lr=0.01, momentum=0.5), lambda o: torch.optim.lr_scheduler.StepLR(o, 2)),
    ],
)
def test_an_optimiser_and_a_scheduler_may_be_named_or_given(optimizer, schedule, tmp_path):
    network, data = fewshot.MLP(1, 1), waves(tasks_per_step=1)
    stock = copy.deepcopy(network)
    (fit := trainer(4)).fit(fewshot.Joint(network, optimizer=optimizer, schedule=schedule, lr=0.01), data)
    scheduler = torch.optim.lr_scheduler.StepLR(sgd := torch.optim.SGD(stock.parameters(), 0.01, momentum=0.5), 2)
    for x, y, queries, targets in (data.episode("train", i) for i in range(4)):
        sgd.zero_grad()
        nn.functional.mse_loss(stock(torch.cat([x, queries])), torch.cat([y, targets])).backward()
        sgd.step()
        scheduler.step()
    fit.save_checkpoint(tmp_path / "a.ckpt")
    assert_close(fewshot.load(tmp_path / "a.ckpt").network.state_dict(), stock.state_dict())


def test_the_tuner_sweeps_the_rate_and_training_starts_afresh_at_its_suggestion(tmp_path):
    learner, watch = fewshot.MAML(fewshot.MLP(1, 1), optimizer="sgd", schedule="linear"), Watch()
    fit, before = (
        trainer(2, callbacks=[watch], default_root_dir=tmp_path, log_every_n_steps=1),
        flat(learner.parameters()),
    )
    search = tuner.Tuner(fit).lr_find(
        learner, datamodule=waves(), num_training=60, max_lr=1e4, early_stop_threshold=None
    )
    assert torch.tensor(search.results["loss"][-1]).isnan(), "only a rate that rises would diverge"
    assert torch.equal(before, flat(learner.parameters())) and learner.lr == search.suggestion() != 0.001
    fit.fit(learner, waves())
    assert watch.episodes == [0, 1, 2, 3] and watch.rates == [[learner.lr], [learner.lr / 2]]
    fit.save_checkpoint(tmp_path / "a.ckpt")
    assert fewshot.load(tmp_path / "a.ckpt").lr == learner.lr


def test_stochastic_weight_averaging_averages_and_then_estimates_statistics_anew():
    class Ends(lightning.Callback):
        def on_train_epoch_end(self, trainer, learner):
            ends.append(flat(learner.parameters()))

    network = nn.Sequential(nn.Flatten(), kept := nn.BatchNorm1d(256), nn.Linear(256, 4), nn.BatchNorm1d(4))
    nn.init.uniform_(kept.running_var, 1, 2)
    ends, watch, data, before = [], Watch(), Patterns(tasks_per_step=1), kept.running_var.clone()
    swa = callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1, device=None)
    trainer(max_epochs=4, limit_train_batches=3, callbacks=[swa, watch, Ends()]).fit(fewshot.ProtoNet(network), data)
    assert watch.rates[9] == [pytest.approx(0.05)] and len(set(watch.episodes)) == len(watch.episodes)
    assert_close(flat(network.parameters()), torch.stack(ends[:3]).mean(0))
    seen = torch.cat([x for index in watch.episodes[12:] for x in data.episode("train", index)[::2]])
    assert_close(network[3].running_mean, network[:3](seen).mean(0))
    assert torch.equal(kept.running_var, before)


def test_a_changing_accumulation_repeats_no_episode_and_the_schedule_still_ends():
    schedule, watch = callbacks.GradientAccumulationScheduler({0: 4, 1: 1, 2: 2}), Watch()
    learner = fewshot.MAML(fewshot.MLP(1, 1), schedule="linear", lr=0.007)
    trainer(max_epochs=3, limit_train_batches=4, callbacks=[schedule, watch]).fit(learner, waves())
    assert watch.episodes == list(range(24)) and watch.rates[-1] == [pytest.approx(0.001)]


def test_weights_that_a_callback_unfreezes_train_from_then_on():
    class Thaw(callbacks.BaseFinetuning):
        def freeze_before_training(self, learner):
            self.freeze(learner.network.body)

        def finetune_function(self, learner, epoch, optimizer):
            states.append(flat(learner.network.body.parameters()))
            if epoch == 1:
                self.unfreeze_and_add_param_group(learner.network.body, optimizer)

    states = []
    trainer(max_epochs=3, limit_train_batches=2, callbacks=[Thaw()]).fit(fewshot.MAML(fewshot.MLP(1, 1)), waves())
    assert torch.equal(states[0], states[1]) and not torch.equal(states[1], states[2])


def test_load_from_checkpoint_keeps_the_settings_and_takes_changes(tmp_path):
    learner = fewshot.Reptile(conv(3), inner_steps=2, inner_optimizer="adam", normalisation="transductive")
    (fit := trainer(2)).fit(learner, Patterns())
    fit.save_checkpoint(path := tmp_path / "a.ckpt")
    x, y, queries, _ = Patterns().episode("test", 0)
    for loaded in (fewshot.Reptile.load_from_checkpoint(path), fewshot.MetaLearner.load_from_checkpoint(str(path))):
        assert torch.equal(loaded.adapt(x, y)(queries), learner.adapt(x, y)(queries))
    changed = fewshot.Reptile.load_from_checkpoint(path, map_location="cpu", inner_steps=7)
    assert (changed.inner_steps, changed.inner_optimizer) == (7, "adam")


@pytest.mark.parametrize("make", [lambda: fewshot.MAML(conv(3)), lambda: fewshot.ProtoNet(conv())])
def test_predict_gives_each_test_episodes_predictions(make):
    learner, data = make().eval(), Patterns()
    expected = [learner.adapt(x, y)(queries) for x, y, queries, _ in (data.episode("test", i) for i in range(7))]
    assert_close(torch.cat(trainer().predict(learner, data)), torch.stack(expected), rtol=1e-3, atol=1e-4)


def test_another_logger_has_the_hyperparameters_and_each_entry_before_the_run_ends(tmp_path):
    class Reads(lightning.Callback):
        def on_train_batch_start(self, trainer, learner, batch, index):
            if index == 5:
                found.extend(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))

    logger, found = loggers.CSVLogger(tmp_path), []
    fit = trainer(6, logger=logger, log_every_n_steps=2, val_check_interval=3, callbacks=[Reads()])
    fit.fit(fewshot.MAML(fewshot.MLP(1, 1, [7]), inner_lr=0.02), waves())
    assert [(row["step"], bool(row["val/loss"])) for row in found] == [("2", False), ("3", True), ("4", False)]
    settings = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
    assert (settings["model"], settings["model.inner_lr"], settings["model.network.hidden"]) == (
        "fewshot.MAML",
        0.02,
        [7],
    )


@pytest.mark.parametrize("calls_super", [False, True])
def test_hooks_may_be_overridden_with_or_without_super(calls_super):
    names = "setup", "on_train_start", "on_before_optimizer_step", "on_train_batch_end", "on_validation_epoch_end"
    called, outcomes = set(), []

    def override(name):
        return lambda self, *a, **k: (
            called.add(name) or (calls_super and getattr(fewshot.ProtoNet, name)(self, *a, **k))
        )

    for method in (fewshot.ProtoNet, type("Own", (fewshot.ProtoNet,), {name: override(name) for name in names})):
        torch.manual_seed(0)
        (fit := trainer(3)).fit(learner := method(conv(), schedule="cosine"), Patterns())
        outcomes.append((learner.state_dict(), fit.callback_metrics))
    assert_close(*outcomes)
    assert called == set(names)
