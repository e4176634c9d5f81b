"""Several processes, signals and resuming."""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import lightning
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from fewshot import InputError
from fewshot.runs.signals import UNFINISHED
from tests import ranks
from tests.fewshot.test_waiting import Counted
from tests.helpers import REPOSITORY, command, stored


def test_two_processes_give_the_answer_of_one_for_every_method(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.ranks", tmp_path, "2"], cwd=REPOSITORY, check=True, timeout=900)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, ranks.outcomes(1)[1], rtol=1e-6, atol=1e-7)
    assert all(len(scores["loss"]) == 7 for _, scores in first.values())


class Signal(lightning.Callback):
    """Sends this process the signal that the environment names, in the middle of the step that it names."""

    def on_before_backward(self, trainer, learner, loss):
        step, name = os.environ.get("SIGNAL_AT", "-1 none").split()
        if trainer.global_step + 1 == int(step) and trainer.global_rank == trainer.world_size - 1:
            os.environ.pop("SIGNAL_AT")
            if name == "crash":
                raise KeyError("crash")
            os.kill(os.getpid(), getattr(signal, name))


WITH_SIGNAL = f"--trainer.callbacks+ {__name__}.Signal"
SHORT = "--trainer.max_steps 8 --trainer.val_check_interval 3 --data.val_episodes 2 --trainer.log_every_n_steps 1"


def curve(run):
    return [(e.step, e.value) for e in EventAccumulator(f"{run}/tensorboard").Reload().Scalars("train/objective")]


def assert_same_run(a, b):
    for which in ("last", "best"):
        assert_close(stored(a, which)["state_dict"], stored(b, which)["state_dict"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        "omniglot-maml --data.train_ways 6 --trainer.accumulate_grad_batches 2",
        "omniglot-reptile --model.eval_inner_steps 2",
        "omniglot-lstm --trainer.precision 64-true",
        "omniglot-protonet --data.train_ways 6",
    ],
)
def test_an_interrupted_run_ends_on_identical_weights(options, cli, omniglot, monkeypatch):
    monkeypatch.setattr("fewshot.reports.figures.evaluation_figures", lambda *_: {})
    small = f"--data.root {omniglot} --model.network.filters 4 --data.tasks_per_step 2"
    fit = f"fit --preset {options} {small} {SHORT} {WITH_SIGNAL} --run_dir"
    cli(f"{fit} whole")
    for step, name in ((2, "SIGTERM"), (3, "SIGINT"), (4, "SIGUSR1")):
        monkeypatch.setenv("SIGNAL_AT", f"{step} {name}")
        assert cli(f"{fit} cut") == UNFINISHED and stored("cut")["global_step"] == step
        time.sleep(1)  # TensorBoard orders event files by names that hold whole seconds.
    monkeypatch.setenv("SIGNAL_AT", "8 crash")
    with pytest.raises(KeyError):
        cli(f"{fit} cut")
    assert stored("cut")["global_step"] == 6
    time.sleep(1)
    assert cli(f"{fit} cut") == 0
    assert_same_run("whole", "cut")
    assert curve("cut") == curve("whole")
    assert [entry["step"] for entry in stored("cut")["fewshot"]["run"]["validations"]] == [3, 6, 8]


def test_a_traced_run_with_workers_saves_when_its_whole_group_is_signalled(cli):
    fit = "fit --preset sinusoid-maml --trainer.max_steps 600 --trainer.limit_val_batches 0 --run_dir"
    process = command(*f"{fit} cut --data.num_workers 1".split(), start_new_session=True)
    while process.poll() is None and not Path("cut/checkpoints/last.ckpt").exists():
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGTERM)
    output = process.communicate(timeout=900)[0]
    assert process.returncode == UNFINISHED and stored("cut")["fewshot"]["plan"]["mode"] == "traced", output
    cli(f"{fit} cut")
    cli(f"{fit} whole")
    assert_close(stored("cut")["state_dict"], stored("whole")["state_dict"], rtol=0, atol=0)


def test_under_slurm_the_warning_requeues_the_array_task_and_a_cancel_does_not(cli, monkeypatch, tmp_path):
    (fake := tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> calls\n')
    fake.chmod(0o755)
    job = {"SLURM_JOB_ID": "12", "SLURM_ARRAY_JOB_ID": "10", "SLURM_ARRAY_TASK_ID": "2"}
    for name, value in (job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    for moment in ("1 SIGTERM", "2 SIGUSR1"):
        monkeypatch.setenv("SIGNAL_AT", moment)
        assert cli(f"fit --preset sinusoid-maml {SHORT} {WITH_SIGNAL}") == UNFINISHED
    assert Path("calls").read_text() == "requeue 10_2\n"


def test_a_signal_to_one_rank_stops_both_and_another_layout_finishes_the_run(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    fit = f"fit --preset sinusoid-maml {SHORT} {WITH_SIGNAL} --trainer.precision 64-true --run_dir"
    two = command(*f"{fit} cut --trainer.devices 2".split(), env=os.environ | {"SIGNAL_AT": "4 SIGTERM"})
    output = two.communicate(timeout=900)[0]
    assert two.returncode == UNFINISHED and "at step 4" in output, output
    cli(f"{fit} cut")
    cli(f"{fit} whole")
    assert_close(stored("cut")["state_dict"], stored("whole")["state_dict"])


class Collectives(lightning.Callback):
    """Writes the collectives of each of the later steps."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step > 20:
            self.counted.__exit__(None, None, None)
            calls = {
                name: n for name, n in self.counted.calls.items() if name in ("allreduce_", "broadcast_", "barrier")
            }
            with open(f"collectives{trainer.global_rank}", "a") as file:
                print(json.dumps(calls), file=file)
        if 20 <= trainer.global_step < trainer.max_steps:
            self.counted = Counted().__enter__()


def test_a_step_with_too_few_tasks_grows_and_costs_two_collectives(cli, omniglot, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    fit = f"fit --preset omniglot-protonet --data.root {omniglot} --run_dir run --data.train_ways 2"
    fit += " --model.network.filters 4 --trainer.limit_val_batches 0 --trainer.max_steps 30"
    two = command(*f"{fit} --trainer.devices 2 --trainer.callbacks+ {__name__}.Collectives".split(), env=os.environ)
    assert "rises from 1 to 2" in two.communicate(timeout=900)[0] and two.returncode == 0
    steps = list(map(json.loads, Path("collectives0").read_text().splitlines()))
    # The gradient and the running statistics and, now and then, a vote or a log entry.
    assert (
        all(step.keys() == {"allreduce_"} for step in steps) and statistics.median(x["allreduce_"] for x in steps) == 2
    )
    assert cli(f"{fit} --trainer.callbacks+ {__name__}.Collectives") == 0  # One process takes it for the same run.


def test_more_devices_than_slurm_launched_processes_are_refused(cli, monkeypatch):
    for name, value in {"NTASKS": 1, "JOB_NAME": "job", "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(InputError, match=r"2 devices, but the job was launched with 1 process.*--ntasks-per-node=2"):
        cli("fit --preset sinusoid-maml --trainer.devices 2")


def test_when_a_rank_dies_the_job_ends(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    fit = f"fit --preset sinusoid-maml {SHORT} {WITH_SIGNAL} --run_dir run --trainer.devices 2"
    two = command(*fit.split(), env=os.environ | {"SIGNAL_AT": "5 SIGKILL"})
    two.communicate(timeout=900)
    assert two.returncode not in (0, UNFINISHED) and stored("run")["global_step"] == 3
