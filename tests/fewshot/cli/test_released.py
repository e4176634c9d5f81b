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

    shutil.copy(f"{name}/results/test.json", "old.json")
    assert cli(f"test --run_dir {name}") == 0
    old, new = (json.loads(Path(path).read_text()) for path in ("old.json", f"{name}/results/test.json"))
    assert_close(new["per_episode"], old["per_episode"], rtol=1e-4, atol=1e-6)
    assert new["checkpoint"] == old["checkpoint"] and new["data"].items() >= old["data"].items()
    assert cli(f"compare old.json {name} --output table.csv") == 0
    assert len(Path("table.csv").read_text().splitlines()) == 2, "the two are one configuration"

    before = stored(name)
    assert cli(f"fit --config {name}/config.yaml --run_dir {name} --trainer.max_steps 6") == 0
    after = stored(name)
    assert [entry["step"] for entry in after["fewshot"]["run"]["validations"]] == [2, 4, 6]
    assert not all(map(torch.equal, before["state_dict"].values(), after["state_dict"].values()))
