"""`fit`, `validate` and `test`, as a user runs them."""

import errno
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fewshot
import fewshot.cli
from fewshot import InputError, presets
from fewshot.execution import choice
from fewshot.runs.folder import RunFolder
from tests.helpers import command, stored

SINE = "fit --preset sinusoid-maml --run_dir run --data.val_episodes 4 --data.test_episodes 9 --trainer.max_steps"
AGAIN = f"{SINE} 7 --trainer.val_check_interval 3 --trainer.log_every_n_steps 2"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    assert fewshot.cli.run(AGAIN.replace("--run_dir run", f"--run_dir {folder}").split()) == 0
    return folder


@pytest.fixture
def run(finished, cli):
    """A copy of a finished run, as ./run."""
    return Path(shutil.copytree(finished, "run"))


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


def test_the_best_checkpoint_is_the_best_validation_and_the_last_step_validates(run):
    history = stored(run)["fewshot"]["run"]["validations"]
    assert [entry["step"] for entry in history] == [3, 6, 7] and stored(run)["global_step"] == 7
    assert stored(run, "best")["global_step"] == min(history, key=lambda entry: entry["loss"])["step"]
    torch.testing.assert_close(fewshot.load(run).state_dict(), stored(run, "best")["state_dict"], rtol=0, atol=0)


def test_tensorboard_has_the_curves_figures_and_hyperparameters(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [2, 4, 6, 7]
    assert [event.step for event in events.Scalars("val/loss_before")] == [3, 6, 7]
    assert set(events.Tags()["images"]) == {"val/adaptation", "val/fits"}
    assert b"model.inner_lr" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_a_result_states_its_protocol_and_agrees_with_its_own_episodes(run, cli):
    config = (run / "config.yaml").read_text()
    cli("test --run_dir run --output out.json")
    result = json.loads(Path("out.json").read_text())
    losses = result["per_episode"]["loss"]
    # Student's t with 8 degrees of freedom.
    expected = statistics.mean(losses), 2.306004 * statistics.stdev(losses) / 3, statistics.median(losses)
    assert list(result["loss"].values()) == pytest.approx(expected)
    assert [result[key] for key in ("method", "episodes", "shots", "transductive")] == ["MAML", 9, 10, False]
    assert result["curve"]["loss"][-1] == pytest.approx(expected[0]) and "accuracy" not in result
    assert Path("out.json").read_text() == (run / "results" / "test.json").read_text()
    assert (run / "config.yaml").read_text() == config


def test_another_protocol_is_honoured_and_gets_its_own_file(run, cli):
    cli("test --run_dir run --model.inner_steps 8")
    cli("test --run_dir run --data.frequency [2,2]")
    cli("validate --run_dir run")
    results = {path.name: json.loads(path.read_text()) for path in run.glob("results/*.json")}
    assert len(results) == 3 and "test.json" not in results and results["validate.json"]["episodes"] == 4
    assert results["test-eval_inner_steps=8.json"]["curve"]["steps"] == list(range(9))
    assert len({result["data"]["fingerprint"] for result in results.values()}) == 2


def test_a_finished_run_is_left_alone_and_other_settings_are_listed(run, overriding_cli):
    before = snapshot(run)
    assert overriding_cli(AGAIN) == 0
    with pytest.raises(InputError, match=r"(?s)model.lr: 0.005 there, 0.1 here.*seed_everything: 0 there, 1 here"):
        overriding_cli(f"{AGAIN} --model.lr 0.1 --seed_everything 1")
    with pytest.raises(InputError, match="max_steps: 7 there, 5 here"):
        overriding_cli(f"{AGAIN} --trainer.max_steps 5")
    assert snapshot(run) == before


def test_a_higher_max_steps_extends_a_run_on_the_same_validation_steps(run, overriding_cli):
    constant = f"{AGAIN} --model.schedule constant --run_dir"
    for line in (
        f"{constant} extended",
        f"{constant} extended --trainer.max_steps 13",
        f"{constant} whole --trainer.max_steps 13",
    ):
        overriding_cli(line)
    assert [entry["step"] for entry in stored("extended")["fewshot"]["run"]["validations"]] == [3, 6, 7, 9, 12, 13]
    torch.testing.assert_close(stored("extended")["state_dict"], stored("whole")["state_dict"], rtol=0, atol=0)
    overriding_cli("fit --config whole/config.yaml --run_dir copy")
    torch.testing.assert_close(stored("copy")["state_dict"], stored("whole")["state_dict"], rtol=0, atol=0)


def test_a_time_limit_ends_the_job_but_not_the_run(cli, monkeypatch):
    # A clock that gains a tenth of a second whenever the timer reads it, however busy the machine is.
    clock = SimpleNamespace(monotonic=itertools.count(step=0.1).__next__)
    monkeypatch.setattr("lightning.pytorch.callbacks.timer.time", clock)
    fit, steps = f"{SINE} 1000000 --model.compile false --trainer.max_time 00:00:00:01", []
    for _ in range(2):
        assert cli(fit) == 75
        steps.append(stored("run")["global_step"])
    assert steps[1] > steps[0]


def test_an_option_that_cannot_take_effect_after_training_is_refused(cli):
    cli("fit --preset sinusoid-ridge --run_dir run --trainer.max_steps 1 --trainer.limit_val_batches 0")
    with pytest.raises(InputError, match="first value"):
        cli("test --run_dir run --model.regulariser 9")


def test_an_edited_table_cannot_move_training_classes_into_the_test(cli, table):
    shutil.copy(table, "t.csv")
    cli("fit --preset table-ridge --run_dir run --data.root t.csv --data.label kind --trainer.max_steps 1")
    Path("t.csv").write_text(table.read_text() + "k0,0,0\n")
    with pytest.raises(InputError, match="would leak"):
        cli("test --run_dir run --data.split_seed 1")


def test_nor_can_another_encoding_of_its_accents(cli, table):
    Path("t.csv").write_text(table.read_text().replace("\nk", "\n\u00e9"), "utf-8")
    cli("fit --preset table-ridge --run_dir run --data.root t.csv --data.label kind --trainer.max_steps 1")
    Path("t.csv").write_text(table.read_text().replace("\nk", "\ne\u0301"), "utf-8")
    with pytest.raises(InputError, match="would leak"):
        cli("test --run_dir run")


def test_the_working_folder_is_not_searched_for_a_strangers_modules(run):
    (run / "planted.py").touch()
    probe = (
        "import sys, importlib.util as u, fewshot.cli as c; c.run = lambda _: bool(u.find_spec('planted')); c.main()"
    )
    assert subprocess.run([sys.executable, "-P", "-c", probe, "test"], cwd=run).returncode == 0


def test_two_jobs_cannot_write_to_one_folder(run, overriding_cli):
    with RunFolder(run).locked(), pytest.raises(InputError, match="Another job"):
        overriding_cli(f"{AGAIN} --trainer.max_steps 9")


def test_a_full_disk_leaves_the_previous_checkpoint(run, overriding_cli, monkeypatch):
    def full(descriptor):
        if "ckpt" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        overriding_cli(f"{AGAIN} --trainer.max_steps 9")
    assert stored(run)["global_step"] == 7 and len(list((run / "checkpoints").iterdir())) == 2


def test_a_nan_stops_the_run_and_keeps_finite_weights(cli):
    diverge = "--model.optimizer sgd --model.lr 0.5 --trainer.gradient_clip_val null --checkpoint_seconds 0"
    with pytest.raises(InputError, match="NaN"):
        cli(f"{SINE} 99 {diverge}")
    assert all(weight.isfinite().all() for weight in fewshot.load("run").parameters())


def test_a_damaged_or_newer_checkpoint_is_named(run):
    newer = stored(run)
    newer["fewshot"]["format"] = 99
    torch.save(newer, "newer.ckpt")
    with pytest.raises(InputError, match="newer fewshot"):
        fewshot.load("newer.ckpt")
    os.truncate(run / "checkpoints" / "best.ckpt", 2000)
    with pytest.raises(InputError, match=r"best.ckpt is truncated"):
        fewshot.load(run)


@pytest.mark.parametrize("planted", [{"class_path": "stranger.Net"}, "stranger.Net"])
def test_a_strangers_run_imports_nothing(run, cli, monkeypatch, planted):
    Path("stranger.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(".")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["trainer"]["callbacks"] = [planted]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert cli("test --run_dir run") == 0
    checkpoint = stored(run, "best")
    checkpoint["fewshot"]["model"]["init_args"]["network"] = planted
    torch.save(checkpoint, run / "checkpoints" / "best.ckpt")
    for attempt in (lambda: cli("test --run_dir run"), lambda: fewshot.load(run)):
        with pytest.raises(InputError, match="stranger"):
            attempt()
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--preset omniglot-mamml", "Did you mean omniglot-maml"),
        ("--preset sinusoid-protonet", "cannot do regression"),
        ("--preset sinusoid-ridge --model fewshot.ProtoNet", "only classifies"),
        ("--preset omniglot-maml --data.root {root} --data.ways 21", "21 classes, but the val split has 20"),
        ("--preset omniglot-maml --data.root {root} --data.shots 19", "has 20 examples"),
        ("--preset omniglot-boil --data.root {root} --data.train_ways 6", "6 outputs"),
        ("--preset omniglot-maml --data.root {root} --data.train_queries 0", "train_queries"),
        ("--preset omniglot-maml --data.root nowhere", "is not a folder"),
        ("--preset omniglot-maml --data.root . --data.download false", "Put images_background.zip"),
        ("--preset sinusoid-maml --data.shots 0", "shots must be at least 1"),
        ("--preset sinusoid-maml --data.shots ten", "data.shots: Expected a.*int"),
        ("--preset sinusoid-maml --model.inner_step 2", "inner_step"),
        ("--preset sinusoid-maml --model.network.outputs 3", "Match the network to the data"),
        (
            "--preset sinusoid-maml --data.tasks_per_step 1 --trainer.devices 2",
            "tasks_per_step to at least 2",
        ),
        ("--preset sinusoid-maml --trainer.val_check_interval 0", "cannot be 0"),
        ("--preset omniglot-maml --data.root {root} --model.keep_statistics true", "never been estimated"),
        ("--config missing.yaml", "missing.yaml"),
    ],
)
def test_bad_input_is_explained_before_anything_is_written(cli, omniglot, options, message):
    with pytest.raises(InputError, match=message) as caught:
        cli(f"fit --run_dir run {options.format(root=omniglot)}")
    assert not Path("run").exists() and "\n" not in str(caught.value)


def test_the_command_prints_bad_input_as_one_line():
    process = command("fit", "--preset", "nonsense")
    assert re.fullmatch(r"fewshot: error: There is no preset .*\n", process.communicate()[0])
    assert process.returncode == 2


def test_a_backbone_starts_another_method_and_a_leaking_split_is_refused(overriding_cli, omniglot, photos):
    small = f"--data.root {omniglot} --model.network.filters 4 --trainer.max_steps 1 --trainer.limit_val_batches 0"
    overriding_cli(f"fit --preset omniglot-simpleshot --run_dir a {small}")
    overriding_cli(f"fit --preset omniglot-boil --run_dir b {small} --model.lr 0 --init_from a")
    first, second = (fewshot.load(name).network.blocks.state_dict() for name in "ab")
    torch.testing.assert_close(first, second)
    with pytest.raises(InputError, match="differs from this one"):
        overriding_cli(f"fit --preset omniglot-ridge --run_dir c {small} --model.network.filters 5 --init_from a")
    with pytest.raises(InputError, match="strided is False there"):
        overriding_cli(f"fit --preset omniglot-joint --run_dir c {small} --init_from a")
    with pytest.raises(InputError, match=r"trained on .*Angelic"):
        overriding_cli("test --run_dir a --data.split lake")
    with pytest.raises(InputError, match=r"5 outputs.*3-way"):
        overriding_cli("test --run_dir b --data.ways 3")
    other = f"--data datamodules.ImageFolder --data.root {photos} --data.queries 2 --data.test_episodes 3"
    overriding_cli(f"test --run_dir a {other} --output o.json")
    assert json.loads(Path("o.json").read_text())["data"]["name"] == "ImageFolder"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_text("kind,x,y\n" + "".join(f"k{i % 15},{i % 15 + i / 999},{i % 7}\n" for i in range(180)))
    return path


@pytest.fixture
def faults(monkeypatch):
    """Why each faster plan was dropped."""
    found, fault = [], choice._fault
    monkeypatch.setattr(choice, "_fault", lambda *arguments: found.append(fault(*arguments)) or found[-1])
    return found


# FC100's presets differ from CIFAR-FS's only in their classes.
@pytest.mark.filterwarnings("ignore:The .* split in .* images, not")
@pytest.mark.parametrize("name", [x for x in presets.names() if x == "fc100-maml" or not x.startswith("fc100")])
def test_every_preset_takes_a_step(name, cli, omniglot, mini_imagenet, cifar, photos, table, tiny_bert, faults):
    """With fewer tasks, examples and filters, which the made-up data and the time allow."""
    settings = presets.settings(name)
    data, model = settings["data"]["init_args"], settings["model"]["init_args"]
    options = ["--data.tasks_per_step 2 --trainer.max_steps 1 --trainer.limit_val_batches 0 --trainer.logger false"]
    few = "--data.train_ways 5 --data.train_shots 2" + " --data.train_queries 1" * (data.get("train_queries") != 0)
    few = "--data.queries 1 " + ("--data.supervised_batch 4" if "supervised_batch" in data else few)
    roots = {
        "Omniglot": omniglot,
        "MiniImageNet": mini_imagenet,
        "CIFARFS": cifar,
        "FC100": cifar,
        "ImageFolder": f"{photos} --data.size 16",
        "Table": f"{table} --data.label kind",
        "Text": f"texts.csv --data.backbone {tiny_bert}",
    }
    Path("texts.csv").write_text("text,label\n" + "".join(f"w{i % 15} w{15 + i // 15},{i % 15}\n" for i in range(120)))
    rows = (f"w{i % 15} w{15 + i // 15},{i**2 % 7},{'ab'[i // 15 % 2]},site {i % 15}\n" for i in range(240))
    Path("sites.csv").write_text("text,x,label,site\n" + "".join(rows))
    if name in ("table-mixed", "table-cnp", "table-tnp", "table-dkt"):
        roots, options = {}, [*options, f"--data.root {table} --data.task kind --data.target x --data.queries 1"]
    elif name.endswith("mixedlogistic"):
        inputs = f"--data.backbone {tiny_bert}" if name.startswith("text") else "--data.features [x]"
        roots, options = {}, [*options, f"--data.root sites.csv --data.task site --data.label label {inputs}"]
    elif name.startswith(("pixels", "completion")):
        options.append(f"--data.root {photos}")
    if root := roots.get(settings["data"]["class_path"].split(".")[1]):
        options += [f"--data.root {root}", few]
    if model["network"] and model["network"]["class_path"] == "fewshot.Conv4":
        options.append("--model.network.filters 4")
    assert cli(f"fit --preset {name} --run_dir run {' '.join(options)}") == 0
    assert stored("run")["global_step"] == 1
    assert fewshot.load("run").transductive == ("transductive" in presets.about(name).split()[-1])
    # No check raises a false alarm. Only solvers and dropout cannot be batched.
    assert not any(faults) or "logistic" in name or "dropout" in str(model), faults
