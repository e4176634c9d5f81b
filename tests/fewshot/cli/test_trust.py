"""Nothing of the user's is overwritten, and exit status 0 means a whole, finite, correctly labelled result."""

import copy
import csv
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import datamodules
import fewshot
from fewshot import InputError
from fewshot.reports.results import file_hash
from fewshot.runs.protocol import StoredRun, assign, prepare
from tests.helpers import make_photos, stored

QUICK = "--trainer.max_steps 2 --data.val_episodes 2 --data.test_episodes 6"
SINE = f"fit --preset sinusoid-maml {QUICK} --run_dir"
FOLDER = f"fit --preset folder-protonet --data.size 16 --model.network.filters 4 --data.queries 2 {QUICK}"


def result(path):
    return json.loads(Path(path).read_text())


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture
def shop(cli):
    """A tested run on ./sales.csv, whose sales are near 1e11."""
    lines = (f"s{i % 15},{i % 11},{10**11 + i % 15 + i % 11 / 4}\n" for i in range(180))
    Path("sales.csv").write_text("shop,price,sales\n" + "".join(lines))
    Path("one.csv").write_text("price,sales\n" + "".join(f"{i},{10**11 + i / 4}\n" for i in range(8)))
    columns = "--data.task shop --data.target sales"
    linear = "--model.network.hidden [] --model.regulariser 1e-6"
    cli(f"fit --preset table-ridge --data.root sales.csv {columns} {linear} {QUICK} --run_dir run")
    cli("test --run_dir run")


WRITERS = {
    "predict --run_dir run --support one.csv --query one.csv --output": [".csv"],
    "export --run_dir run --support one.csv --output": [".pt2"],
    "test --run_dir run --data.shots 3 --output": [".json"],
    "compare run --output": [".csv", ".md", ".tex"],
    "compare run --plot": [".png", ".pdf", ".svg"],
}


@pytest.mark.parametrize("line", WRITERS)
def test_a_command_replaces_its_own_output_and_no_other_file(line, shop, cli):
    for suffix in WRITERS[line]:
        Path(f"notes{suffix}").write_text("mine")
        Path(f"link{suffix}").symlink_to(f"notes{suffix}")
        Path(f"folder{suffix}").mkdir()
        taken = [path for path in Path().rglob(f"*{suffix}") if not path.stem.startswith(("out", "compare"))]
        before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
        for path in (*taken, f"run/checkpoints/new{suffix}", f"sales.csv/new{suffix}"):
            with pytest.raises(InputError, match=r"Name another|not be overwritten|not a folder|must be a"):
                cli(f"{line} {path}")
        assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
        assert cli(f"{line} out{suffix}") == cli(f"{line} out{suffix}") == 0


@pytest.mark.parametrize("name", ["config.yaml", "checkpoints/mine.ckpt", "results/test.json"])
def test_fit_takes_no_folder_in_which_it_could_replace_a_file(name, cli):
    cli(f"{SINE} first")
    (path := Path("mine", name)).parent.mkdir(parents=True)
    path.write_text(text := Path("first/config.yaml").read_text())
    with pytest.raises(InputError, match="another --run_dir"):
        cli(f"{SINE} mine")
    assert [file.read_text() for file in Path("mine").rglob("*") if file.is_file()] == [text]


def test_nor_one_within_its_data(cli):
    make_photos(Path("classes"), 15, 3)
    with pytest.raises(InputError, match="within the data"):
        cli(f"{FOLDER} --data.root classes --run_dir classes/run")


def test_large_predictions_keep_their_digits_and_none_is_nan(shop, cli):
    cli("predict --run_dir run --support one.csv --query one.csv --output out.csv")
    assert [float(row["prediction"]) - 10**11 for row in rows("out.csv")] == pytest.approx(np.arange(8) / 4, abs=1e-3)
    Path("vast.csv").write_text("price,sales\n1,1\n-1e200,2\n")
    for line, cause in (
        ("predict --support one.csv --query vast.csv --output new.csv", "row 3 of vast.csv"),
        ("predict --support vast.csv --query one.csv --output new.csv", "not a finite number"),
        ("export --support vast.csv --output new.pt2", "not a finite number"),
    ):
        with pytest.raises(InputError, match=cause):
            cli(f"{line} --run_dir run")
    assert not list(Path().glob("*new*"))


@pytest.mark.parametrize("validation", ["", "--trainer.limit_val_batches 0"])
def test_a_last_step_that_diverges_does_not_finish(validation, overriding_cli, capsys):
    for _ in range(2):
        with pytest.raises(InputError, match="diverged"):
            overriding_cli(f"{SINE} run --trainer.max_steps 1 --model.optimizer sgd --model.lr 1e4 {validation}")
    with pytest.raises(InputError, match="diverged"):
        overriding_cli("test --run_dir run")
    assert "inished" not in capsys.readouterr().out


class Meddle(lightning.Callback):
    def on_test_batch_start(self, *_):
        if os.environ["MEDDLE"] == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            shutil.copy("other/checkpoints/best.ckpt", "run/checkpoints/best.ckpt")


def test_a_test_that_is_stopped_or_overtaken_says_so(cli, monkeypatch):
    cli(f"{SINE} run")
    cli(f"{SINE} other --seed_everything 1")
    test, scored = (
        f"test --run_dir run --trainer.callbacks+ {__name__}.Meddle",
        file_hash(Path("run/checkpoints/best.ckpt")),
    )
    monkeypatch.setenv("MEDDLE", "signal")
    assert cli(f"{test} --data.test_episodes 300") == 143 and not any(Path("run/results").iterdir())
    monkeypatch.setenv("MEDDLE", "replace")
    assert cli(test) == 0 and result("run/results/test.json")["checkpoint"]["sha256"] == scored
    with pytest.raises(InputError, match="trained on since"):
        cli("compare run")


METHODS = """
import fewshot

class Scored(fewshot.MAML):
    directions = {"mae": "min", "calm": "max"}

    def __init__(self, network, power: int = 2, **kwargs):
        super().__init__(network, **kwargs)
        self.power = power

    def loss(self, predictions, targets):
        return ((predictions - targets).abs() ** self.power).mean()

    def metrics(self, predictions, targets):
        errors = (predictions - targets).abs()
        return super().metrics(predictions, targets) | {"mae": errors.mean(), "calm": -predictions.abs().mean()}
"""


@pytest.fixture
def own(cli, monkeypatch):
    Path("own_methods.py").write_text(METHODS)
    monkeypatch.syspath_prepend(Path.cwd())
    yield "--model own_methods.Scored"
    sys.modules.pop("own_methods", None)


def test_a_users_metric_stands_under_its_own_name_and_may_pick_the_checkpoint(own, overriding_cli, capsys):
    for name, options in {"a": "", "b": "--model.monitor calm"}.items():
        overriding_cli(f"{SINE} {name} {own} --trainer.max_steps 12 --trainer.val_check_interval 4 {options}")
    history = stored("a")["fewshot"]["run"]["validations"]
    assert stored("a", "best")["global_step"] == min(history, key=lambda entry: entry["loss"])["step"]
    assert (
        stored("b", "best")["global_step"]
        == max(history, key=lambda entry: entry["calm"])["step"]
        != stored("a", "best")["global_step"]
    )
    assert {"train/mae", "val/mae", "val/mae_before"} <= set(
        EventAccumulator("a/tensorboard").Reload().Tags()["scalars"]
    )
    overriding_cli("test --run_dir a --trust own_methods")
    learner, data = fewshot.load("a", trust=["own_methods"]), datamodules.Sinusoid(queries=100)
    errors = [
        (learner.adapt(x, y)(q) - t).abs().mean().item() for x, y, q, t in (data.episode("test", i) for i in range(6))
    ]
    assert result("a/results/test.json")["mae"]["mean"] == pytest.approx(np.mean(errors), rel=1e-5)
    assert (
        "accuracy" not in capsys.readouterr().out
        and fewshot.evaluate("a", trust=["own_methods"])["mae"] == result("a/results/test.json")["mae"]
    )
    overriding_cli("compare a --output table.csv")
    assert float(rows("table.csv")[0]["mae"]) == pytest.approx(np.mean(errors), rel=1e-5)
    with pytest.raises(InputError, match="monitor must be one of"):
        overriding_cli(f"{SINE} c {own} --model.monitor mse")


def test_compare_ranks_only_like_with_like_and_drops_no_row(own, cli):
    for name, options in {"stock": "", "squared": own, "absolute": f"{own} --model.power 1"}.items():
        cli(f"{SINE} {name} {options}")
        cli(f"test --run_dir {name} --trust own_methods")
    with pytest.raises(InputError, match="define 'loss' differently"):
        cli("compare squared absolute")
    cli("compare squared absolute --metric mae --output table.csv")
    assert (
        len(table := rows("table.csv")) == 2
        and "loss" not in table[0]
        and float(table[0]["mae"]) < float(table[1]["mae"])
    )
    shutil.copytree("stock", "copy")
    cli("test --run_dir stock --trainer.precision bf16-mixed --output coarse.json")
    cli("compare stock copy squared coarse.json --output table.csv")
    assert sorted((row["runs"], row["seeds"]) for row in rows("table.csv")) == [
        ("coarse.json", "1"),
        ("squared", "1"),
        ("stock, copy", "1"),
    ]
    with pytest.raises(InputError, match=r"6 episode.* NaN or infinite"):
        cli("test --run_dir stock --model.inner_lr 1e6 --output nan.json")
    with pytest.raises(InputError, match=r"nan\.json diverged"):
        cli("compare stock nan.json")


def test_another_source_is_scored_on_all_its_classes_and_a_copy_of_the_own_on_its_split(cli, photos, capsys):
    cli(f"{FOLDER} --data.root {photos} --run_dir run")
    shutil.copytree(photos, "moved")
    make_photos(Path("other"), 20, 3)
    for folder in list(Path("other").iterdir()):
        folder.rename(folder.with_name(folder.name.replace("class", "kind")))
    for image in Path("other").glob("*/*"):
        Image.open(image).rotate(180).save(image)
    moved, own = (fewshot.evaluate("run", changes)["data"] for changes in ({"data.root": "moved"}, None))
    assert moved == own | {"source": moved["source"]}
    cli("test --run_dir run --data.root other --data.ways 20")
    assert "from 20 classes" in capsys.readouterr().out
    assert fewshot.evaluate("run", {"data.root": "other", "data.test_classes": 6})["data"]["classes"] == 6


def test_a_training_class_is_known_under_any_name_and_after_an_edit(cli, photos):
    shutil.copytree(photos, "classes")
    cli(f"{FOLDER} --data.root classes --run_dir run")
    held_out = datamodules.ImageFolder("classes", size=16).tasks("test").classes
    for number, folder in enumerate(sorted(Path("classes").iterdir())):
        (folder / "0.png").unlink()
        folder.rename(f"classes/{(number + 1) % 15}")
    with pytest.raises(InputError, match="would leak"):
        cli("test --run_dir run")
    with pytest.raises(InputError, match="would leak"):
        lightning.Trainer(logger=False).test(
            fewshot.load("run"), datamodules.ImageFolder("classes", size=16, queries=2)
        )
    # In another place it is another source, of which only what the run has never seen is scored.
    Path("classes").rename("elsewhere")
    run = StoredRun("run")
    assign(settings := copy.deepcopy(run.settings), "data.root", "elsewhere")
    protocol = prepare(run, settings, "test", ["data.root"])
    assert set(protocol.data.tasks("test").classes) == {str((int(name[-2:]) + 1) % 15) for name in held_out}
    assert protocol.remarks[0].startswith("Left out 10 of the 15")


def test_a_feature_cannot_become_the_target(shop, cli):
    with pytest.raises(InputError, match="none of them can be the answer"):
        cli("test --run_dir run --data.target price")


def test_compare_takes_the_latest_test_of_edited_data(shop, cli):
    Path("sales.csv").write_text(Path("sales.csv").read_text().replace(".25", ".5"))
    cli("test --run_dir run --output latest.json")
    cli("compare run --output table.csv")
    assert float(rows("table.csv")[0]["loss"]) == pytest.approx(result("latest.json")["loss"]["mean"])
    assert result("latest.json")["loss"] != result("run/results/test.json")["loss"]


@pytest.mark.parametrize("damage", ["pixels", "labels", "read-only"])
def test_a_cache_is_checked_and_may_be_read_only(damage, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path))

    def everything():
        tasks = datamodules.ImageFolder(photos, size=8).tasks("val")
        return tasks.items.rows.clone(), tasks.fingerprint

    pixels, fingerprint = everything()
    [data], [index] = tmp_path.glob("*/*.u8"), tmp_path.glob("folder-*/*.json")
    if damage == "pixels":
        data.write_bytes(data.read_bytes()[::-1])
    elif damage == "labels":
        index.write_text(index.read_text().replace("class03", "class04", 1))
    else:  # Permissions do not bind root, so the lock is refused in their place.
        monkeypatch.setattr("datamodules.storage.cache.FileLock", lambda path: Path("/", "no", "such").open("w"))  # noqa: SIM115
    assert torch.equal(everything()[0], pixels) and everything()[1] == fingerprint
