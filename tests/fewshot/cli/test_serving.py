"""`predict`, `export` and `compare`."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.stats
import torch
from lightning import Trainer
from PIL import Image

import fewshot
import fewshot.cli
from datamodules import Table
from datamodules.tables import identifiers
from fewshot import InputError
from fewshot.reports import tabulate

NAMES = ["-5", "=cmd()", "猫 & $co_1$"]


def rows(path):
    return list(csv.DictReader(Path(path).open(encoding="utf-8")))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, photos):
    root = tmp_path_factory.mktemp("runs")
    small = f"--data.root {photos} --data.ways 3 --data.size 16 --model.network.filters 8 --trainer.limit_val_batches 0"
    variants = {"protonet": "", "maml": "", "lstm": "", "fomaml": "--model.normalisation transductive"}
    for method, extra in variants.items():
        fewshot.cli.run(
            f"fit --preset folder-{method} --run_dir {root / method} {small} --trainer.max_steps 5 {extra}".split()
        )
    return root


@pytest.fixture
def folders(cli, photos):
    """./support with 1, 2 and 3 examples, and ./query with two more images of each class."""
    for label, name in enumerate(NAMES):
        images = sorted((photos / f"class{label:02}").iterdir())
        for folder, chosen in (
            (Path("support", name), images[: label + 1]),
            (Path("query", "deep", str(label)), images[-2:]),
        ):
            folder.mkdir(parents=True)
            for image in chosen:
                shutil.copy(image, folder)
    Path("query", "._a.png").write_text("clutter")


def pixels(paths, size=16):
    """The documented preprocessing, written without the package."""
    images = [np.asarray(Image.open(path).convert("RGB").resize((size, size), Image.LANCZOS)) for path in paths]
    return (np.stack(images).transpose(0, 3, 1, 2) / 255).astype(np.float32)


def test_predict_labels_a_tree_names_what_it_cannot_read_and_equals_the_library(cli, runs, folders, capsys):
    Path("query", "broken.JPG").write_text("not an image")
    assert cli(f"predict --run_dir {runs}/protonet --support support --query query --output out.csv") == 1
    out, err = capsys.readouterr()
    assert "broken.JPG" in err and "on the support set: 100.0%" in out
    table = rows("out.csv")
    assert [row["label"] for row in table] == ["-5"] * 2 + ["'=cmd()"] * 2 + [NAMES[2]] * 2
    support = torch.from_numpy(pixels(sorted(Path("support").glob("*/*"))))
    predict = fewshot.load(runs / "protonet").adapt(support, torch.tensor([0, 1, 1, 2, 2, 2]))
    expected = predict(torch.from_numpy(pixels(row["path"] for row in table))).softmax(1).amax(1)
    assert [float(row["confidence"]) for row in table] == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_runs_classifier_is_saved_whole_and_knows_its_own_examples(cli, runs, folders):
    shutil.copy(next(Path("support").glob("*/*")), "query/seen.png")
    shutil.copytree(runs / "maml", "run")
    cli("predict --run_dir run --support support --query query --output first.csv --save saved")
    shutil.rmtree("run")
    cli("predict --classifier saved --query query --output second.csv")
    assert rows("first.csv") == rows("second.csv")
    *others, seen = (float(row["familiarity"]) for row in rows("first.csv"))
    assert seen == pytest.approx(1, abs=1e-5) and max(others) < seen


@pytest.mark.parametrize("method", ["protonet", "maml", "lstm"])
def test_exports_match_predict_at_any_batch_size(cli, runs, folders, method):
    shared = f"--run_dir {runs}/{method} --support support --output"
    cli(f"predict --query query {shared} out.csv")
    cli(f"export {shared} model.onnx")
    cli(f"export {shared} model.pt2")
    table, extra = rows("out.csv"), {"fewshot.json": ""}
    x, session = pixels(row["path"] for row in table), onnxruntime.InferenceSession("model.onnx")
    program = torch.export.load("model.pt2", extra_files=extra)
    assert json.loads(extra["fewshot.json"])["classes"] == NAMES
    assert json.loads(session.get_modelmeta().custom_metadata_map["fewshot.json"])["preprocessing"]["size"] == 16
    for size in (1, 6):
        for logits in (
            torch.from_numpy(session.run(None, {"inputs": x[:size]})[0]),
            program.module()(torch.from_numpy(x[:size])),
        ):
            expected = [float(row["confidence"]) for row in table[:size]]
            assert logits.softmax(1).amax(1).tolist() == pytest.approx(expected, abs=1e-4)
    if method == "lstm":
        alone = "import sys, torch; sys.modules['fewshot'] = None\n"
        alone += "torch.export.load('model.pt2').module()(torch.rand(3, 3, 16, 16))"
        subprocess.run([sys.executable, "-c", alone], check=True)


def test_a_transductive_learner_is_not_exported(cli, runs, folders):
    with pytest.raises(InputError, match="depends on the other queries"):
        cli(f"export --run_dir {runs}/fomaml --support support --output model.pt2")


def test_a_table_is_answered_in_its_own_units_task_by_task(cli):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": np.repeat([f"{i:03}" for i in range(15)], 12), "price": random.uniform(10, 20, 180)})
    frame["sales"] = 5000 + (frame.shop.astype(int) - 7) * 30 * frame.price
    frame.to_csv("all.csv", index=False)
    frame[::2].to_csv("support.csv", index=False, sep=";", decimal=",")
    frame[1::2][["price", "shop"]].to_parquet("query.parquet")
    linear = "--model.network.hidden [] --model.regulariser 1e-5 --trainer.max_steps 1"
    cli(f"fit --preset table-ridge --run_dir run --data.root all.csv --data.task shop --data.target sales {linear}")
    cli("predict --run_dir run --support support.csv --query query.parquet --output out.csv")
    assert [float(row["prediction"]) for row in rows("out.csv")] == pytest.approx(frame.sales[1::2].tolist(), rel=1e-3)
    frame[:12].to_csv("one.csv", index=False)
    cli("export --run_dir run --support one.csv --output shop.pt2")
    assert torch.export.load("shop.pt2").module()(torch.tensor([[15.0]])).item() == pytest.approx(1850, rel=1e-3)
    with pytest.warns(UserWarning, match="14 task.s. have no support row"):
        assert cli("predict --run_dir run --support one.csv --query query.parquet --output out.csv") == 0
    widths = (out := pd.read_csv("out.csv")).upper - out.lower
    assert widths[:6].max() < widths[6:].min()
    renamed = "predict --run_dir run --support renamed.csv --query renamed.csv --output out.csv"
    frame.rename(columns={"shop": "store"}).to_csv("renamed.csv", index=False)
    with pytest.raises(InputError, match=r"no column 'shop'.*If 'store' does, give --task"):
        cli(renamed)
    cli(f"{renamed} --task store")
    assert [float(row["prediction"]) for row in rows("out.csv")] == pytest.approx(frame.sales.tolist(), rel=1e-3)
    with pytest.raises(InputError, match="overwrite the input"):
        cli("predict --run_dir run --support one.csv --query all.csv --output all.csv")


def test_intervals_cover_as_often_as_they_say_and_rows_keep_their_numbers_and_ids(cli):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": np.repeat(range(100), 20), "price": random.normal(size=2000)})
    frame["sales"] = frame.shop * frame.price / 50 + random.normal(size=2000) * (0.2 + frame.shop / 50)
    frame.to_csv("all.csv", index=False)
    frame[::2].to_csv("support.csv", index=False)
    header, *lines = frame[1::2].assign(order=[f"{i:04}" for i in range(1000)]).to_csv(index=False).splitlines()
    Path("query.csv").write_text("\n".join([header, lines[0], ",,,", "", *lines[1:]]))
    linear = "--model.network.hidden [] --trainer.max_steps 1 --trainer.limit_val_batches 0"
    cli(f"fit --preset table-ridge --run_dir run --data.root all.csv --data.task shop --data.target sales {linear}")
    for coverage in (0.5, 0.9):
        cli(
            f"predict --run_dir run --support support.csv --query query.csv --output out.csv "
            f"--id order --coverage {coverage}"
        )
        out = pd.read_csv("out.csv", dtype={"order": str})
        assert frame.sales[1::2].between(out.lower.values, out.upper.values).mean() == pytest.approx(coverage, abs=0.05)
    assert (out.row[:2].tolist(), out.order[:2].tolist()) == ([1, 4], ["0000", "0001"])


def test_a_run_that_took_an_id_for_a_feature_resumes_tests_and_predicts_with_it(cli, monkeypatch):
    Path("all.csv").write_text("id,x,kind\n" + "".join(f"{i},{i % 7},k{i // 12}\n" for i in range(180)))
    fit = "fit --preset table-protonet --run_dir run --data.root all.csv --data.label kind --data.val_episodes 2"
    with monkeypatch.context() as patch:
        patch.setattr(identifiers, "suspicion", lambda *_: "")
        cli(f"{fit} --trainer.max_steps 1")
    assert cli("fit --run_dir run --trainer.max_steps 2") == 0 == cli("test --run_dir run --data.test_episodes 2")
    learner, data = fewshot.load("run/checkpoints/last.ckpt"), Table("all.csv", label="kind", test_episodes=2)
    with pytest.warns(UserWarning, match="'id'"):
        Trainer(logger=False, enable_progress_bar=False).test(learner, data, verbose=False)
    assert learner.preprocessing["features"] == data.format.features == ["id", "x"]


def test_a_table_is_classified_with_labels_as_typed(cli):
    Path("all.csv").write_text("kind,x\n" + "".join(f"k{i % 15},{i % 15 + np.sin(i):.3f}\n" for i in range(180)))
    Path("support.csv").write_text("Kind,X\n007,1\nNA,12\n")
    Path("query.csv").write_text("x\n11\n2\n")
    data = "--data.root all.csv --data.label kind --data.keep [x]"
    cli(f"fit --preset table-protonet --run_dir run {data} --trainer.max_steps 1")
    cli("predict --run_dir run --support support.csv --query query.csv --output out.csv")
    assert [(row["row"], row["label"]) for row in rows("out.csv")] == [("1", "NA"), ("2", "007")]


def test_compare_groups_seeds_pairs_episodes_and_refuses_other_protocols(cli):
    losses = {}
    for name, options in {"a": "", "b": "--seed_everything 1", "$c_1$": "--model.inner_lr 0"}.items():
        cli(
            f"fit --preset sinusoid-maml --run_dir {name} --trainer.max_steps 1 --trainer.limit_val_batches 0 {options}"
        )
        cli(f"test --run_dir {name} --data.test_episodes {30 if len(losses) == 2 else 31} --output result.json")
        losses[name] = np.array(json.loads(Path("result.json").read_text())["per_episode"]["loss"][:30])
    cli("compare $c_1$ a b --output table.csv")
    best, other = rows("table.csv")
    paired = losses["$c_1$"] - (losses["a"] + losses["b"]) / 2
    assert (best["runs"], best["seeds"]) == ("a, b", "2") and Path("table.png").exists()
    assert float(other["difference"]) == pytest.approx(paired.mean(), rel=1e-5)
    by_seeds = scipy.stats.t.ppf(0.975, 1) * scipy.stats.sem([losses["a"].mean(), losses["b"].mean()])
    assert float(other["difference_ci95"]) >= 0.999 * by_seeds
    cli("compare $c_1$=$c_1$ a --output table.tex")
    assert r"\$c\_1\$" in Path("table.tex").read_text()
    cli("test --run_dir a --data.queries 5 --data.test_episodes 30 --output five.json")
    with pytest.raises(InputError, match="queries is 5 and 100"):
        cli("compare five.json b")


def test_only_formulas_are_escaped(tmp_path):
    verbatim, formulas = (
        ["-", "-1.5e3", "+7", "a=b", "007", 'say "a,b"'],
        ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"],
    )
    with (tmp_path / "t.csv").open("wb") as file:
        tabulate.write_csv(file, ["text"], ([text] for text in verbatim + formulas))
    assert [row["text"] for row in rows(tmp_path / "t.csv")] == verbatim + [f"'{text}" for text in formulas]
    assert tabulate.markdown(["a"], [["<b>|x"]]).endswith("| \\<b\\>\\|x |\n")
