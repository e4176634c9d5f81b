"""Runs stored by released versions open, answer, test, compare and go on as they did."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fewshot
from tests.helpers import stored

RUNS = [
    *(f"folder-{name}" for name in ("logistic", "maml", "mamlpp", "matching", "protonet", "simpleshot")),
    *(f"sinusoid-{name}" for name in ("anil", "fomaml", "joint", "lstm", "maml", "mamlpp", "metasgd", "reptile")),
    "sinusoid-ridge",
    "table-ridge",
]


@pytest.fixture
def released(cli):
    """A writable copy, as the working folder, because the runs name their data by relative paths."""
    if not os.environ.get("FEWSHOT_TEST_RUNS"):
        pytest.skip("FEWSHOT_TEST_RUNS does not name a folder with format-1/")
    source = Path(os.environ["FEWSHOT_TEST_RUNS"], "format-1")
    assert sorted(path.parent.name for path in source.glob("*/config.yaml")) == RUNS
    for path in filter(Path.is_file, source.rglob("*")):
        path.relative_to(source).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, path.relative_to(source))


@pytest.mark.parametrize("name", RUNS)
def test_a_format_1_run_answers_tests_compares_and_extends(name, released, cli):
    given = torch.load("expected.pt")[name]
    assert_close(fewshot.load(name).adapt(given["support_x"], given["support_y"])(given["query_x"]), given["answer"])

    assert cli(f"compare {name}") == 0
    shutil.copy(f"{name}/results/test.json", "old.json")
    assert cli(f"test --run_dir {name}") == 0
    old, new = (json.loads(Path(path).read_text()) for path in ("old.json", f"{name}/results/test.json"))
    assert_close(new["per_episode"], old["per_episode"], rtol=1e-4, atol=1e-6)
    assert new["checkpoint"]["step"] == old["checkpoint"]["step"] and new["data"].items() >= old["data"].items()
    assert cli(f"compare old.json {name} --output table.csv") == 0
    assert len(Path("table.csv").read_text().splitlines()) == 2, "the two are one configuration"

    before = stored(name)
    assert cli(f"fit --run_dir {name} --trainer.max_steps 6") == 0
    after = stored(name)
    assert [entry["step"] for entry in after["fewshot"]["run"]["validations"]] == [2, 4, 6]
    assert not all(map(torch.equal, before["state_dict"].values(), after["state_dict"].values()))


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
