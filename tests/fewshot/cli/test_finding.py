"""A newcomer finds the way, and a run that is resumed gets on or says why not."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import lightning
import psutil
import pytest
from torch.testing import assert_close

from fewshot import InputError, presets
from tests.helpers import command, make_photos, stored

SINE = "fit --preset sinusoid-maml --data.val_episodes 2 --trainer.max_steps 4 --run_dir"


@pytest.mark.parametrize("words", ["--help", "--version", "presets", "presets subspace-logistic"])
def test_the_quick_commands_import_no_torch_and_suit_any_console(words):
    probe = "import atexit, sys, fewshot.cli as c; atexit.register(lambda: print('torch' in sys.modules)); c.main()"
    output = subprocess.check_output(
        [sys.executable, "-c", probe, *words.split()], env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert len(lines := output.splitlines()) > 1 and lines[-1] == b"False"


def test_ctrl_c_during_imports_prints_nothing():
    interrupt = (
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'numpy' and signal.raise_signal(2))"
    )
    probe = f"import signal, sys, fewshot.cli as c; {interrupt}; c.main()"
    done = subprocess.run([sys.executable, "-c", probe, "fit"], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_help_is_one_screen_of_the_presets_own_options(cli, capsys):
    cli("fit --preset omniglot-maml --help")
    text = capsys.readouterr().out
    assert len(text.splitlines()) < 36 and re.search(r"--data.shots 1 ", text) and "--model.inner_lr" in text
    cli("fit --preset omniglot-protonet --help")
    assert "inner_lr" not in capsys.readouterr().out
    with pytest.raises(SystemExit):
        cli("fit --help_all")
    assert "--trainer.detect_anomaly" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "guess"),
    [
        (f"{SINE} run --data.shot 3", "--data.shots"),
        (f"{SINE} run --inner_lr 3", "--model.inner_lr"),
        (f"{SINE} run --model.shots 3", "--data.shots"),
        (f"{SINE} run --model.network.hiden [3]", "--model.network.hidden"),
        (f"{SINE} run --trainer.max-steps 3", "--trainer.max_steps"),
        ("fit --prest sinusoid-maml", "--preset"),
        ("test --rundir run", "--run_dir"),
        ("predict --suport a --query b --output c.csv", "--support"),
        ("tset", "test"),
    ],
)
def test_a_slip_gets_a_guess(line, guess, cli):
    with pytest.raises(InputError, match=re.escape(f"Did you mean {guess}?")):
        cli(line)


def test_fit_says_where_and_how_it_runs(cli, capsys):
    cli(f"{SINE} run --trainer.accelerator cpu")
    out, err = capsys.readouterr()
    assert re.search(r"Device: cpu .* 1 process\.\nPlan: 25 tasks at a time, eager", out) and " left" in err


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """Ten classes of four, as photographs and as a table."""
    root = tmp_path_factory.mktemp("few")
    (root / "rows.csv").write_text("kind,x\n" + "".join(f"k{i % 10},{i % 10 + i / 99}\n" for i in range(40)))
    make_photos(root / "photos", classes=10, images=4)
    return {"folder": f"{root}/photos --data.size 16", "table": f"{root}/rows.csv --data.label kind"}


@pytest.mark.parametrize(
    "name", [name for name in presets.names() if re.match("folder-|table-(?!mixed|cnp|tnp|dkt)", name)]
)
def test_a_preset_for_ones_own_data_fits_itself_to_a_small_set(name, few, cli, capsys, monkeypatch):
    monkeypatch.setattr("fewshot.reports.figures.evaluation_figures", lambda *_: {})
    fit = f"fit --preset {name} --data.root {few[name.split('-')[0]]} --trainer.max_steps 1 --data.val_episodes 1"
    assert cli(fit) == cli(fit) == 0 and "To fit the data: --data.ways 3" in capsys.readouterr().out
    with pytest.raises(InputError, match="5-way episodes need 5 classes"):
        cli(f"{fit} --data.ways 5 --run_dir typed")


class Stop(lightning.Callback):
    def on_before_backward(self, trainer, learner, loss):
        if trainer.global_step == 1 and (how := os.environ.pop("STOP", None)):
            if how == "memory":
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
            for process in (*psutil.Process().children(), psutil.Process()):
                if process.pid == os.getpid() or process.cmdline() == psutil.Process().cmdline():
                    process.send_signal(signal.SIGUSR1)


@pytest.mark.parametrize("how", ["memory", "signal"])
def test_the_folder_alone_resumes_a_run_also_in_smaller_chunks(how, cli, monkeypatch):
    options = f"--trainer.precision 64-true --data.num_workers {int(how == 'signal')}"
    cli(f"{SINE} whole {options}")
    monkeypatch.setenv("STOP", how)
    line = f"{SINE} cut {options} --trainer.callbacks+ {__name__}.Stop"
    if how == "memory":
        with pytest.raises(InputError, match=r"smaller --model.tasks_per_chunk"):
            cli(line)
    else:
        assert cli(line) == 75
    assert cli(f"fit --run_dir cut --model.tasks_per_chunk 3 --trust {__name__}") == 0
    assert stored("cut")["fewshot"]["plan"]["tasks_per_chunk"] == 3
    assert_close(stored("cut")["state_dict"], stored("whole")["state_dict"])


def test_a_job_that_can_take_no_step_does_not_ask_to_be_run_again(cli):
    cli(f"{SINE} run")
    shutil.copy("run/checkpoints/best.ckpt", "run/checkpoints/last.ckpt")
    assert cli("fit --run_dir run") == 0 and stored("run")["fewshot"]["run"]["finished"]
    with pytest.raises(InputError, match="before it took a step"):
        cli("fit --run_dir run --trainer.max_steps 9 --trainer.max_time 00:00:00:00")


@pytest.mark.parametrize(
    "code",
    [
        "import no_such_library",
        "class Own(fewshot.MAML):\n    def __init__(self, network, **kwargs):\n        len(3)",
        "class Own(fewshot.MAML):\n    def loss(self, a, b):\n        return a @ b",
    ],
)
def test_an_error_in_the_users_module_keeps_its_traceback(code, cli, monkeypatch):
    Path("faulty.py").write_text(f"import fewshot\n{code}")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises((ImportError, TypeError, RuntimeError)) as caught:
        cli(f"{SINE} run --model faulty.Own")
    sys.modules.pop("faulty", None)
    assert Path(caught.traceback[-1].path).name == "faulty.py"


def test_also_where_it_is_a_missing_file(cli):
    Path("faulty.py").write_text(
        "import fewshot\nclass Own(fewshot.MAML):\n    def loss(self, a, b):\n        open('weights.txt')"
    )
    process = command(*f"{SINE} run --model faulty.Own".split())
    assert 'faulty.py", line 4' in process.communicate()[0] and process.returncode == 1
