"""Seeds and settings from one command."""

import csv
import json
import math
import signal
from pathlib import Path

import optuna
import pytest
from torch.testing import assert_close

import fewshot
from fewshot import InputError
from fewshot.runs.sweep import Sweep
from tests.helpers import command, stored

SMALL = "--data.val_episodes 20 --data.test_episodes 10 --trainer.logger false"
FIT = f"fit --preset sinusoid-ridge {SMALL} --trainer.max_steps 20"
SEEDS = "--seed_everything 0 --seed_everything=1"


def rows():
    return list(csv.DictReader(Path("table.csv").read_text().splitlines()))


def test_validation_chooses_among_ordinary_runs_and_one_that_diverges_stops_no_other(cli, capsys):
    rates = "--model.lr 1e30 --model.lr 0 --model.lr 0.01"
    assert cli(f"{FIT} {rates} {SEEDS} --run_dir sweep --jobs 1") == 1
    cli(f"{FIT} --model.lr 0.01 --seed_everything 1 --run_dir alone")
    assert_close(stored("sweep/lr=0.01,seed=1")["state_dict"], stored("alone")["state_dict"], rtol=0, atol=0)
    best, runs = Sweep("sweep").best, [f"sweep/lr=0.01,seed={seed}" for seed in (0, 1)]
    assert best.values == {"model.lr": 0.01}
    assert best.score == pytest.approx(sum(fewshot.evaluate(run, split="val")["loss"]["mean"] for run in runs) / 2)
    assert cli("test --run_dir sweep --jobs 1") == 0 == cli("compare sweep --output table.csv")
    [row] = rows()
    assert (row["runs"], row["seeds"]) == (", ".join(runs), "2") and "validation episodes chose lr=0.01" in row[
        "caption"
    ]
    cli("compare sweep --all --output table.csv")
    assert {row["name"] for row in rows()} == {"Ridge (lr=0.01)", "Ridge (lr=0.0)"} and "diverged" in rows()[0][
        "caption"
    ]


def test_methods_and_episode_shapes_are_not_chosen_among(cli):
    cli(f"{FIT} --preset sinusoid-joint --data.shots 2 --data.shots 3 --jobs 1")
    cli("test --run_dir runs/sweep --jobs 1"), cli("compare runs/sweep --output table.csv")
    assert {(row["name"], row["task"]) for row in rows()} == {
        (m, f"{k}-shot") for m in ("Ridge", "Joint") for k in (2, 3)
    }


def test_a_sweep_grows_without_repeating_a_run_and_a_data_seed_is_a_seed(cli):
    fit = f"{FIT} --data.seed 0 --data.seed 1 --run_dir sweep --jobs 1 --model.lr 0.01"
    cli(fit), cli(f"{fit} --model.lr 0")
    assert sorted(len(setting.runs) for setting in Sweep("sweep").settings) == [2, 2]
    cli("test --run_dir sweep --jobs 1"), cli("compare sweep --output table.csv")
    assert [row["seeds"] for row in rows()] == ["2"]


def test_a_sweep_in_worker_processes_stops_on_a_signal_and_resumes_as_a_whole(cli):
    fit = f"fit --preset sinusoid-ridge {SMALL} --trainer.max_steps 150 --trainer.val_check_interval 50"
    with command(*f"{fit} {SEEDS} --seed_everything 2 --run_dir sweep --jobs 2".split()) as job:
        assert any("Plan:" in line for line in job.stdout)
        job.send_signal(signal.SIGTERM)
        assert "resumes the sweep" in job.stdout.read() and job.wait() == 75
    assert Path("sweep/seed=2") in Sweep("sweep").unfinished()
    assert cli("fit --run_dir sweep --jobs 1") == 0 and not Sweep("sweep").unfinished()
    cli(f"{fit} --run_dir alone")
    assert_close(stored("sweep/seed=0")["state_dict"], stored("alone")["state_dict"], rtol=0, atol=0)


def test_what_is_wrong_with_any_run_or_with_the_folder_is_refused_before_training(cli):
    cli(f"{FIT} --run_dir single")
    for options, message in (
        ("--data.shots 1 --data.shots 0 --run_dir new --jobs 1", "shots"),
        (f"{SEEDS} --run_dir single", "holds a single run"),
        (f"{SEEDS} --run_dir new --trainer.devices 2 --jobs 1", "one device"),
        ("--run_dir new --run_dir other", "Give it once"),
        ("--run_dir new --jobs 2", "no effect"),
    ):
        with pytest.raises(InputError, match=message):
            cli(f"{FIT} {options}")
    assert not Path("new").exists()


def test_an_optuna_objective_is_one_call(cli):
    def objective(trial):
        changes = {"model.lr": trial.suggest_categorical("lr", [0.0, 0.01, 1e30]), "trainer.max_steps": 20}
        changes |= {"data.val_episodes": 20, "trainer.logger": False}
        sweep = {"seed_everything": range(2)} if changes["model.lr"] else None
        return fewshot.fit("sinusoid-ridge", f"trial{trial.number}", changes, sweep=sweep, jobs=1).best.score

    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"lr": [0.0, 0.01, 1e30]}))
    study.optimize(objective)
    assert study.best_params == {"lr": 0.01}
    assert sorted(math.isfinite(trial.value or math.nan) for trial in study.trials) == [False, True, True]


def test_the_size_of_the_test_is_not_swept(cli):
    sizes = "--data.val_episodes 2 --data.test_episodes 5 --data.test_episodes 3"
    cli(f"fit --preset sinusoid-ridge --run_dir one --trainer.max_steps 1 {sizes}")
    cli("test --run_dir one")
    assert json.loads(Path("one/results/test.json").read_text())["episodes"] == 3
