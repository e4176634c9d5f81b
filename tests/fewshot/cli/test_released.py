"""Runs stored by released versions open, answer, test, compare and go on as they did."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import fewshot
from datamodules.storage.hub import DEFAULT_TEXT_BACKBONE
from fewshot.networks.pretrained import DEFAULT_BACKBONE
from fewshot.recipes.building import flatten, with_defaults
from fewshot.runs.folder import RunFolder
from tests.helpers import require_model, stored

RUNS = {
    1: [
        *(f"folder-{name}" for name in ("logistic", "maml", "mamlpp", "matching", "protonet", "simpleshot")),
        *(f"sinusoid-{name}" for name in ("anil", "fomaml", "joint", "lstm", "maml", "mamlpp", "metasgd", "reptile")),
        *("sinusoid-ridge", "table-ridge"),
    ],
    2: [
        *(f"folder-{name}-any-ways" for name in ("anil", "lstm", "maml")),
        *(f"folder-{name}" for name in ("boil", "feat", "implicitmaml", "metabaseline", "metacurvature", "protomaml")),
        *(f"sinusoid-{name}" for name in ("lstm", "maml", "mamlpp", "metasgd", "reptile")),
        *("folder-staged", "bandit-rl2", "navigation-maml", "table-mixed", "text-protonet"),
    ],
}
STAGE = "folder-simpleshot-fcf0ac46"


def copy_here(format):
    """A writable copy, as the working folder, because the runs name their data by relative paths."""
    if not os.environ.get("FEWSHOT_TEST_RUNS"):
        pytest.skip("FEWSHOT_TEST_RUNS does not name a folder with format-1/ and format-2/")
    source = Path(os.environ["FEWSHOT_TEST_RUNS"], f"format-{format}")
    assert {path.parent.name for path in source.glob("*/config.yaml")} - {STAGE} == set(RUNS[format])
    for path in filter(Path.is_file, source.rglob("*")):
        path.relative_to(source).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, path.relative_to(source))


@pytest.fixture
def released(cli):
    copy_here(1)


@pytest.mark.parametrize(("format", "name"), [(format, name) for format in RUNS for name in RUNS[format]])
def test_a_stored_run_answers_tests_compares_and_extends(format, name, cli):
    copy_here(format)
    if name.startswith("text"):
        require_model(DEFAULT_TEXT_BACKBONE)
    if format == 1 or name.startswith(("folder", "sinusoid")):
        given = torch.load("expected.pt")[name]
        predict = fewshot.load(name).adapt(given["support_x"], given["support_y"])
        assert_close(predict(given["query_x"]), given["answer"], rtol=1e-4, atol=1e-5)

    assert cli(f"compare {name}") == 0
    shutil.copy(f"{name}/results/test.json", "old.json")
    assert cli(f"test --run_dir {name}") == 0
    old, new = (json.loads(Path(path).read_text()) for path in ("old.json", f"{name}/results/test.json"))
    assert_close(new["per_episode"], old["per_episode"], rtol=1e-4, atol=1e-6)
    old["data"].pop("source", None)  # It names the folder that the data was in.
    assert new["checkpoint"]["step"] == old["checkpoint"]["step"] and new["data"].items() >= old["data"].items()
    assert cli(f"compare old.json {name} --output table.csv") == 0
    assert len(Path("table.csv").read_text().splitlines()) == 2, "the two are one configuration"

    before = stored(name)
    assert cli(f"fit --run_dir {name} --trainer.max_steps 6") == 0
    after = stored(name)
    assert [entry["step"] for entry in after["fewshot"]["run"]["validations"]] == [2, 4, 6]
    assert not all(map(torch.equal, before["state_dict"].values(), after["state_dict"].values()))


@pytest.mark.parametrize(
    ("name", "query", "model"),
    [
        ("rows", "new-birds.csv", None),
        ("texts", "new-texts.csv", DEFAULT_TEXT_BACKBONE),
        ("images", "classes/c3", f"timm/{DEFAULT_BACKBONE}"),
        ("run", "classes/c3", None),
    ],
)
def test_a_stored_classifier_gives_its_stored_answers_and_again_once_saved_anew(name, query, model, cli):
    copy_here(2)
    if model:
        require_model(model)
    fewshot.Classifier.load(f"classifiers/{name}.classifier").save("again")
    for file in (f"classifiers/{name}.classifier", "again"):
        assert cli(f"predict --classifier {file} --query {query} --output out.csv") == 0
        pd.testing.assert_frame_equal(pd.read_csv("out.csv"), pd.read_csv(f"classifiers/{name}.csv"), atol=1e-4)


def test_a_stored_classifier_of_a_table_takes_that_table_in_python(cli):
    copy_here(2)
    found = fewshot.Classifier.load("classifiers/rows.classifier").predict(pd.read_csv("new-birds.csv"))
    assert found.tolist() == pd.read_csv("classifiers/rows.csv").label.fillna("").tolist()


def test_a_stored_stage_is_reused(cli, capsys, monkeypatch):
    as_released = {"optimizer": "adam", "lr": 0.002, "weight_decay": 0.0, "warmup": 0.0, "dropout": 0.0}
    monkeypatch.setitem(fewshot.presets._entries()["folder-simpleshot"], "model", as_released)
    copy_here(2)
    assert cli("fit --config folder-staged/config.yaml --run_dir again") == 0
    assert f"finished stage in {Path(STAGE).absolute()}" in capsys.readouterr().out


@pytest.mark.parametrize("format", RUNS)
def test_a_migration_gives_a_stored_run_every_argument_that_is_newer_than_it(format, cli):
    """Otherwise a change of that argument's default would change what the run means."""
    copy_here(format)
    for name in RUNS[format]:
        config = RunFolder(name).read_config()
        for part in ("model", "data"):
            assert flatten(with_defaults(config[part])).keys() == flatten(config[part]).keys(), name


def test_an_option_newer_than_a_run_acts_on_it(released, cli):
    cli("test --run_dir sinusoid-maml --model.adapted [head.*] --output head.json")
    head, own = (json.loads(Path(path).read_text()) for path in ("head.json", "sinusoid-maml/results/test.json"))
    assert own["format"] == 1 and head["loss"]["mean"] != pytest.approx(own["loss"]["mean"], rel=1e-3)
    with pytest.raises(fewshot.InputError, match=r"adapted: None there"):
        cli("fit --run_dir sinusoid-maml --model.adapted [head.*] --trainer.max_steps 6")
    assert cli("fit --config sinusoid-maml/config.yaml --run_dir sinusoid-maml --trainer.max_steps 6") == 0


def test_a_run_that_knows_its_classes_by_name_alone_refuses_new_names(released, cli):
    for folder in list(Path("classes").iterdir()):
        folder.rename(folder.with_name(f"new {folder.name}"))
    with pytest.raises(fewshot.InputError, match="no longer in the data"):
        cli("test --run_dir folder-protonet")
