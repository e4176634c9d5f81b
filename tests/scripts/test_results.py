"""The results page is what the result files give, and those are what their commands run."""

import importlib
import sys

import pytest

from fewshot import presets
from fewshot.reports.results import Result
from fewshot.runs.folder import MAY_CHANGE
from tests.helpers import REPOSITORY

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "scripts")
    return importlib.import_module("reproduce")


def test_the_page_matches_the_result_files(script):
    from results import page

    for path in page.PAGES:
        assert page.page(path) == path.read_text("utf-8"), "run scripts/reproduce.py"


def test_each_row_has_results_of_its_present_settings(script):
    rows = {name: row for row in script.ROWS.values() for seed in range(row.seeds) for name in row.evaluations(seed)}
    assert {path.relative_to(script.RESULTS).as_posix() for path in script.RESULTS.rglob("*.json")} == rows.keys()
    # A preset that starts from another's network must show that it gains by it.
    assert not [name for name in presets.names() if presets.settings(name).get("pretrain")]
    for name, row in rows.items():
        result = Result.read(script.RESULTS / name)
        assert (
            result.training.finished
            and result.episodes >= (200 if row.data == "cartpole" else 600)
            and (row.paper or row.head or not result.transductive)
        ), name
        # A result leaves out the settings that only say how a run executes.
        settings = {key: value for key, value in row.settings().items() if key not in MAY_CHANGE}
        assert {key: result.training.settings.get(key) for key in settings} == settings, name


def test_a_row_is_tested_once_and_never_continues_a_run_of_another_length(script, cli, monkeypatch, tmp_path):
    def reproduce(steps):
        options = f"--trainer.max_steps {steps} --data.val_episodes 2 --data.test_episodes 4"
        monkeypatch.setattr(
            script, "ROWS", {"row": script.Row("sinusoid", "ridge", ((None, 10),), False, options=options)}
        )
        script.main()

    monkeypatch.setattr(sys, "argv", ["reproduce.py", "all"])
    monkeypatch.setattr(script, "RESULTS", tmp_path / "published")
    monkeypatch.setattr(script, "write_page", lambda: None)
    monkeypatch.setattr(script, "configure_process", lambda: None)
    reproduce(2)
    [tested], [published] = tmp_path.glob("runs/reproduce/*/results/sinusoid-*.json"), script.RESULTS.iterdir()
    assert Result.read(published).scores == Result.read(tested).scores
    written = tested.stat().st_mtime_ns
    reproduce(2)
    assert tested.stat().st_mtime_ns == written
    with pytest.raises(SystemExit, match="a run of 2 steps, and the row takes 3"):
        reproduce(3)
