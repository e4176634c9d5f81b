"""Reinforcement learning through the same commands."""

import json
from pathlib import Path

import gymnasium
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import datamodules
import fewshot
from fewshot import InputError
from tests.fewshot.cli.test_cluster import WITH_SIGNAL, assert_same_run

SMALL = "--data.tasks_per_step 3 --data.rollouts 4 --data.val_episodes 2 --data.test_episodes 6"


@pytest.mark.parametrize("preset", ["navigation-maml --data.horizon 5", "mdp-rl2 --trainer.accumulate_grad_batches 2"])
def test_a_run_that_stops_between_two_epochs_ends_on_identical_weights(preset, cli, monkeypatch):
    monkeypatch.setattr("fewshot.reports.figures.evaluation_figures", lambda *_: {})
    fit = f"fit --preset {preset} {SMALL} --data.epochs 3 --trainer.max_steps 7 {WITH_SIGNAL} --run_dir"
    cli(f"{fit} whole")
    monkeypatch.setenv("SIGNAL_AT", "4 SIGTERM")
    assert cli(f"{fit} parts") == 75 and cli(f"{fit} parts") == 0
    assert_same_run("whole", "parts")


def test_runs_are_tested_compared_drawn_and_loaded(cli, capsys):
    for method in ("maml", "joint"):
        cli(f"fit --preset navigation-{method} --run_dir {method} {SMALL} --data.horizon 10 --trainer.max_steps 2")
        cli(f"test --run_dir {method}")
    result = json.loads(Path("maml/results/test.json").read_text())
    assert result["curve"]["steps"] == [0, 1, 2, 3] and result["curve"]["return"][-1] == pytest.approx(
        result["return"]["mean"]
    )
    assert (
        sum(result["per_episode"]["return"]) / 6 == pytest.approx(result["return"]["mean"])
        and result["return"]["ci95"] > 0
    )
    assert set(EventAccumulator("maml/tensorboard").Reload().Tags()["images"]) == {"val/adaptation", "val/paths"}
    assert cli("compare maml joint") == 0 and "4-rollout" in capsys.readouterr().out
    assert fewshot.evaluate("maml", {"model.inner_steps": 1})["curve"]["return"] == result["curve"]["return"][:2]
    learner = fewshot.load("maml")
    assert abs(learner.adapt(datamodules.Navigation(horizon=10).task("test", 0))([0, 0])).max() <= 0.1 + 1e-6
    with pytest.raises(InputError, match=r"trained for observations of 2.*has observations of 3"):
        learner.adapt(gymnasium.make("Pendulum-v1"))
    for line, message in (
        ("test --run_dir maml --model.lr 1", "no effect"),
        ("test --run_dir maml --data datamodules.Sinusoid", "cannot learn from Sinusoid"),
        ("test --run_dir maml --model fewshot.MAML", "different kinds of tasks"),
        ("fit --preset sinusoid-maml --run_dir mixed --data datamodules.Bandits", "cannot learn from Bandits"),
    ):
        with pytest.raises(InputError, match=message):
            cli(line)
