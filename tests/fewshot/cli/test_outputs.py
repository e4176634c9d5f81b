"""No command destroys a file."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fewshot import InputError
from tests.helpers import stored

FIT = "fit --preset sinusoid-ridge --run_dir run --trainer.max_steps 1 --data.val_episodes 2 --data.test_episodes 4"
PREDICT = "predict --support s.csv --query s.csv --output"
WRITERS = {
    "out.csv": f"{PREDICT} out.csv",
    "classify.py": "predict --support s.csv --save classify.py",
    "report/index.html": "predict --support s.csv --report report",
    "model.pt2": "export --support s.csv --output model.pt2",
    "result.json": "test --run_dir run --output result.json",
    "run/results/test.json": "test --run_dir run",
    "table.tex": "compare run --output table.tex",
}


@pytest.fixture
def inputs(cli):
    Path("s.csv").write_text("x,y,label\n0.1,3,a\n0.5,1,a\n4.2,2.5,b\n5.9,0.2,b\n")


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_replaced_only_if_it_is_what_a_command_wrote_or_under_overwrite(name, cli, inputs):
    line, path = WRITERS[name], Path(name)
    if " run" in line:
        cli(FIT), cli("test --run_dir run")
    assert cli(line) == cli(line) == 0
    path.write_bytes(edited := path.read_bytes() + b"\n")
    with pytest.raises(InputError, match="--overwrite"):
        cli(line)
    assert path.read_bytes() == edited
    assert cli(f"{line} --overwrite") == 0 and path.read_bytes() != edited


def test_the_refusal_comes_before_the_work_and_an_input_is_never_replaced(cli, inputs):
    Path("notes.csv").write_text("row,label,confidence\n")
    with pytest.raises(InputError, match="not known as a command's output"):
        cli("predict --support missing --query s.csv --output notes.csv")
    with pytest.raises(InputError, match="overwrite the input"):
        cli(f"{PREDICT} s.csv --overwrite")


def test_links_and_permissions_are_kept(cli, inputs):
    cli(f"{PREDICT} real.csv")
    Path("real.csv").chmod(0o600)
    Path("link.csv").symlink_to("real.csv")
    for hard_linked in (False, True):
        if hard_linked:
            os.link("real.csv", "hard.csv")
        cli(f"{PREDICT} link.csv --top {2 - hard_linked}")
        assert Path("link.csv").is_symlink() and Path("real.csv").stat().st_mode & 0o777 == 0o600
        assert ("label_2" in Path("real.csv").read_text()) != hard_linked
    assert Path("hard.csv").samefile("real.csv")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_write_leaves_nothing(number, tmp_path):
    code = (
        "import os, pathlib; from fewshot.runs.outputs import Outputs\n"
        "with Outputs().open(pathlib.Path('new/out.csv')) as file:\n"
        f"    file.write(b'x' * 10**6); os.kill(os.getpid(), {number.value})"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -number
    assert not list(tmp_path.iterdir())


def test_fit_replaces_another_run_only_under_overwrite_and_once_it_can_start(cli):
    cli(FIT)
    Path("run/results/notes.txt").write_text("mine")
    for wrong, message in (("", "--overwrite"), ("--data.shots 0 --overwrite", "shots")):
        with pytest.raises(InputError, match=message):
            cli(f"{FIT} --model.lr 0.5 {wrong}")
    assert stored("run")["global_step"] == 1
    cli(f"{FIT} --model.lr 0.5 --overwrite")
    assert "lr: 0.5" in Path("run/config.yaml").read_text() and Path("run/results/notes.txt").exists()
    assert stored("run/replaced-1")["global_step"] == 1
