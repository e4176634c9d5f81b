"""Predicting for a new group, and neural fields, through the commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image

import datamodules
import fewshot
from datamodules import InputError
from tests.helpers import trainer

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = "--data.val_episodes 10 --trainer.enable_progress_bar false"
PREDICT = "predict --run_dir run --query query.csv --output out.csv"


def growth(birds, first=0):
    """Each bird wanders from a line of its own."""
    random = np.random.default_rng(first)
    steps = random.normal(2, 0.5, (birds, 1)) + random.normal(0, 0.6, (birds, 10))
    mass = 20 + random.normal(0, 3, (birds, 1)) + steps.cumsum(1)
    names = np.repeat([f"b{i}" for i in range(first, first + birds)], 10)
    return pd.DataFrame({"bird": names, "day": np.tile(range(10), birds), "mass": mass.ravel()})


@pytest.mark.parametrize("method", ["mixed", "maml"])
def test_forecasts_from_three_rows_one_or_none_cover_and_widen(cli, method):
    growth(120).to_csv("birds.csv", index=False)
    columns = "--data.root birds.csv --data.task bird --data.target mass"
    cli(f"fit --preset table-{method} {columns} --run_dir run --trainer.max_steps 90 {QUICK}")
    new, widths = growth(150, 1000), []
    (later := new[new.day >= 3]).drop(columns="mass").to_csv("query.csv", index=False)
    for days in (3, 1, 0):
        new[new.day < days].to_csv("support.csv", index=False)
        assert cli(PREDICT + " --support support.csv" * bool(days)) == 0
        out = pd.read_csv("out.csv")
        # A method with no variance has only 24 validation birds to go by.
        covered = later.mass.between(out.lower.values, out.upper.values).mean()
        assert covered == pytest.approx(0.9, abs=0.06 if method == "mixed" else 0.09)
        widths.append((out.upper - out.lower).values.reshape(-1, 7).mean(0))
    assert (np.diff(widths[0]) > 0).all() and widths[0][0] < widths[1][0] < widths[2][0]
    new[:3].assign(bird="B1000").to_csv("support.csv", index=False)
    with pytest.raises(InputError, match=r"'b1000'.*'B1000'"):
        cli(f"{PREDICT} --support support.csv")


@pytest.mark.parametrize("method", ["cnp", "tnp", "dkt", "mixed", "cavia"])
def test_an_exported_group_gives_the_commands_predictions(cli, method):
    # One bird has a single row, which must not shrink every episode.
    pd.concat([growth(20), growth(1, 99)[:1]]).to_csv("birds.csv", index=False)
    columns = "--data.root birds.csv --data.task bird --data.target mass"
    cli(f"fit --preset table-{method} {columns} --run_dir run --trainer.max_steps 2 {QUICK}")
    assert "queries: 5" in Path("run/config.yaml").read_text()
    growth(1, 50).to_csv("query.csv", index=False)
    cli(f"{PREDICT} --support query.csv"), cli("export --run_dir run --support query.csv --output model.pt2")
    exported = torch.export.load("model.pt2").module()(torch.arange(10.0)[:, None])
    assert exported[:, 0].tolist() == pytest.approx(pd.read_csv("out.csv").prediction.tolist(), rel=1e-4)


def sites(count, first=0):
    """The outcome follows the dose, from a threshold that each site has for itself."""
    random = np.random.default_rng(first)
    dose, threshold = random.normal(size=(count, 20)), random.normal(0, 1.5, (count, 1))
    outcome = np.where(dose + 0.3 * random.normal(size=dose.shape) > threshold, "well", "ill")
    names = np.repeat([f"s{i}" for i in range(first, first + count)], 20)
    return pd.DataFrame({"site": names, "dose": dose.ravel(), "outcome": outcome.ravel()})


@pytest.mark.parametrize("preset", ["table-mixedlogistic", "table-maml --model.inner_lr 0.3 --model.lr 0.01"])
def test_labels_keep_their_meaning_and_each_new_site_adapts(cli, preset):
    sites(60).to_csv("sites.csv", index=False)
    fit = f"fit --data.root sites.csv --data.task site --data.label outcome --trainer.max_steps 80 {QUICK} --preset"
    cli(f"{fit} {preset} --run_dir run")
    new, accuracies = sites(40, 100), []
    (queries := new[new.index % 20 >= 6]).drop(columns="outcome").to_csv("query.csv", index=False)
    (support := new[new.index % 20 < 6]).to_csv("support.csv", index=False)
    assert (support.groupby("site").outcome.nunique() == 1).any()
    for given in ("", "--support support.csv --top 2"):
        cli(f"{PREDICT} {given}")
        accuracies.append(((out := pd.read_csv("out.csv")).label == queries.outcome.values).mean())
    assert accuracies[1] > max(0.82, accuracies[0] + 0.1) and np.allclose(out.confidence + out.confidence_2, 1)
    support[:6].to_csv("one.csv", index=False)
    cli("export --run_dir run --support one.csv --output model.onnx")
    [logits] = onnxruntime.InferenceSession("model.onnx").run(None, {"inputs": queries[["dose"]][:14].to_numpy("f4")})
    assert torch.tensor(logits).softmax(1).amax(1).tolist() == pytest.approx(out.confidence[:14].tolist(), abs=1e-4)
    support.replace("ill", "poorly").to_csv("odd.csv", index=False)
    with pytest.raises(InputError, match=r"'poorly'.*ill, well"):
        cli(f"{PREDICT} --support odd.csv")
    with pytest.raises(InputError, match="may lack a class"):
        cli(f"{fit} table-protonet --run_dir other")


def test_texts_and_data_sets_are_split_by_task_and_keep_their_labels(cli, tiny_bert):
    items = [
        {"x": torch.tensor([i // 12, i % 12 / 12]), "who": i // 12, "label": 10 * (i % 3 == 0)} for i in range(180)
    ]
    data = datamodules.FromDataset(items, task="who", shots=2, queries=10, val_episodes=2)
    owners = [{int(data.episode(split, i).query_x[0, 0]) for i in range(40)} for split in ("train", "val", "test")]
    x, y = data.episode("test", 0)[2:]
    assert sum(map(len, owners)) == len(set.union(*owners)) == 15 and data.shared_labels == ["0", "10"]
    assert len(x[:, 0].unique()) == 1 and y.tolist() == ((12 * x[:, 1]).round() % 3 == 0).tolist()
    trainer(1).fit(fewshot.MAML(fewshot.MLP(2, 2)), data)
    rows = [(f"w{i % 12} w{i // 12 + 20}", f"a{i // 12}", "yn"[i % 2]) for i in range(180)]
    pd.DataFrame(rows, columns=["text", "author", "label"]).to_csv("query.csv", index=False)
    source = f"--data.root query.csv --data.task author --data.backbone {tiny_bert}"
    cli(f"fit --preset text-maml {source} --run_dir run --trainer.max_steps 1 {QUICK}")
    cli(f"{PREDICT} --support query.csv")
    assert set((out := pd.read_csv("out.csv")).label) <= {"y", "n"} and len(out) == 180


def test_pixels_are_an_images_own_and_no_image_is_in_two_splits(photos, tmp_path):
    (flat := tmp_path / "flat").mkdir()
    for i, file in enumerate(files := sorted(photos.glob("*/*"))):
        shutil.copy(file, flat / f"{i}{file.suffix}"), shutil.copy(file, flat / f"copy {i}{file.suffix}")
    for root in (photos, flat):
        data = datamodules.Pixels(root, size=8, shots=10)
        rows = [np.concatenate(list(data.tasks(split).classes.values())) for split in ("train", "val", "test")]
        assert len(np.unique(np.concatenate(rows))) == sum(map(len, rows)) == len(files)
    assert datamodules.Pixels(flat, size=16).tasks("test").classes.keys() == data.tasks("test").classes.keys()
    x, y, queries, targets = data.episode("test", 0)
    place = ((torch.cat([x, queries]) + 1) * 3.5).round().long()
    image = torch.full((8, 8, 3), -1.0).index_put(tuple(place.T), torch.cat([y, targets]))
    originals = [np.asarray(Image.open(file).convert("RGB").resize((8, 8), Image.Resampling.LANCZOS)) for file in files]
    assert len(y) == 10 and any(np.allclose(255 * image, original, atol=1e-3) for original in originals)


@pytest.mark.parametrize("preset", ["pixels-maml", "completion-tnp --data.shots 20 --data.train_queries 9"])
def test_a_field_is_scored_in_decibels_says_what_it_was_scored_on_and_is_drawn(cli, photos, preset, capsys):
    cli(f"fit --preset {preset} --data.root {photos} --data.size 8 --run_dir run --trainer.max_steps 1 {QUICK}")
    cli("test --run_dir run --data.test_episodes 2 --output r.json")
    result, fitting = json.loads(Path("r.json").read_text()), preset == "pixels-maml"
    errors = result["per_episode"]["loss" if fitting else "mse"]
    assert result["per_episode"]["psnr"] == pytest.approx(-10 * np.log10(errors), abs=1e-3)
    assert result["queries_are_support"] == fitting == ("scored on the support set" in capsys.readouterr().out)
    assert list(Path("run/results").glob("*-images.png"))


def test_groups_that_give_equal_answers_by_chance_are_no_leak(cli):
    random = np.random.default_rng(0)
    person, item = np.divmod(np.arange(2400), 12)
    rows = {
        "person": person,
        "age": random.integers(0, 90, 200)[person],
        "item": item,
        "agrees": random.random(2400) < 0.1,
    }
    pd.DataFrame(rows).to_csv("answers.csv", index=False)
    columns = "--data.root answers.csv --data.task person --data.label agrees --data.features [age,item]"
    assert cli(f"fit --preset table-maml {columns} --run_dir run --trainer.max_steps 1 {QUICK}") == 0


def test_other_columns_do_not_hide_how_far_a_forecast_reaches_and_a_new_group_gets_the_common_line(cli):
    def with_noise(frame):
        noise = np.random.default_rng(len(frame)).normal(size=(len(frame), 8))
        return frame.join(pd.DataFrame(noise).add_prefix("z"))

    with_noise(growth(120)).to_csv("birds.csv", index=False)
    columns = "--data.root birds.csv --data.task bird --data.target mass"
    cli(f"fit --preset table-ridge {columns} --run_dir run --trainer.max_steps 60 {QUICK}")
    new = with_noise(growth(150, 1000))
    new[new.day < 3].to_csv("support.csv", index=False), (later := new[new.day >= 3]).to_csv("query.csv", index=False)
    cli(f"{PREDICT} --support support.csv")
    assert later.mass.between((out := pd.read_csv("out.csv")).lower.values, out.upper.values).mean() > 0.8
    cli(PREDICT)
    assert np.polyfit(later.day, pd.read_csv("out.csv").prediction, 1)[0] == pytest.approx(2, abs=0.3)
    (
        new[:3].to_csv("support.csv", index=False),
        later.rename(columns={"bird": "animal"}).to_csv("query.csv", index=False),
    )
    with pytest.raises(InputError, match="If 'animal' does, give --task"):
        cli(f"{PREDICT} --support support.csv")


def test_none_is_a_label_and_one_number_in_two_spellings_is_refused(tmp_path):
    (frame := sites(15).replace("well", "None")).to_csv(path := tmp_path / "t.csv", index=False)
    data = datamodules.Table(path, task="site", label="outcome")
    assert data.shared_labels == ["None", "ill"] and sum(map(len, data.tasks("test").classes.values())) == 100
    frame.replace({"s1": "13", "s2": "13.0"}).to_csv(path, index=False)
    with pytest.raises(InputError, match=r"'13\.0'.*'13'"):
        datamodules.Table(path, task="site", label="outcome").tasks("train")
