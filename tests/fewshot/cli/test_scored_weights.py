"""A score is of the weights and the data that it names."""

import os
import shutil
import signal
from pathlib import Path

import lightning
import numpy as np
import pytest
from lightning.pytorch.utilities.exceptions import SIGTERMException
from PIL import Image

import datamodules
import fewshot
from fewshot import InputError
from fewshot.runs.signals import requeue_slurm_job
from tests.helpers import Patterns, conv, trainer

FIT = "fit --preset sinusoid-ridge --data.val_episodes 2 --data.test_episodes 8 --trainer.logger false"
FOLDER = "--data.size 32 --data.ways 2 --data.queries 1 --data.val_episodes 2 --data.test_episodes 2"
FOLDER += " --model.network.filters 4 --trainer.max_steps 1 --trainer.logger false"


def enter_slurm(monkeypatch):
    for name in ("JOB_ID", "NTASKS", "PROCID", "LOCALID", "NODEID"):
        monkeypatch.setenv(f"SLURM_{name}", str(int(name in ("JOB_ID", "NTASKS"))))
    monkeypatch.setenv("SLURM_JOB_NAME", "job")
    monkeypatch.setenv("PATH", "")  # So that no `scontrol` is found.


def test_no_evaluation_loads_or_writes_a_slurm_checkpoint(cli, monkeypatch):
    (
        cli(f"{FIT} --run_dir run --trainer.max_steps 1"),
        cli(f"{FIT} --run_dir other --trainer.max_steps 1 --seed_everything 1"),
    )
    expected = fewshot.evaluate("run")["loss"]["mean"]
    shutil.copy("other/checkpoints/last.ckpt", "hpc_ckpt_1.ckpt")
    enter_slurm(monkeypatch)
    data = datamodules.Sinusoid(**fewshot.runs.folder.RunFolder("run").read_config()["data"]["init_args"])
    assert fewshot.evaluate("run")["loss"]["mean"] == expected
    assert trainer().test(fewshot.load("run"), data, verbose=False)[0]["test/loss"] == pytest.approx(expected)

    class Warned(lightning.Callback):
        def on_test_batch_start(self, *_):
            os.kill(os.getpid(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    with pytest.raises(SIGTERMException):
        fewshot.evaluate("run", {"data.test_episodes": 5000}, trainer=trainer(callbacks=[Warned()]))
    signal.signal(signal.SIGUSR1, before)
    assert [path.name for path in Path().glob("hpc*")] == ["hpc_ckpt_1.ckpt"]
    with pytest.warns(UserWarning, match="saved, but the job was not requeued"):
        requeue_slurm_job()


def test_weights_that_change_under_an_evaluation_give_no_score(cli):
    class Swap(lightning.Callback):
        def on_test_start(self, _, learner):
            next(learner.parameters()).data.add_(1)

    cli(f"{FIT} --run_dir run --trainer.max_steps 1")
    with pytest.raises(InputError, match="changed during the evaluation"):
        fewshot.evaluate("run", trainer=trainer(callbacks=[Swap()]))


@pytest.fixture
def scenes(cli):
    """Six classes of unlike pictures, and lists that split them."""
    random = np.random.default_rng(0)
    for label, i in np.ndindex(6, 6):
        Path(f"scenes/c{label}").mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(random.integers(256, size=(12, 12, 3), dtype=np.uint8)).resize((64, 64))
        picture.save(f"scenes/c{label}/{i}.png")
    Path("lists").mkdir()
    for split, names in {"train": "c0\nc1", "val": "c2\nc3", "test": "c4\nc5"}.items():
        Path(f"lists/{split}.txt").write_text(names)
    return f"--data.root scenes --data.classes lists {FOLDER}"


def test_a_stage_or_a_run_that_validated_on_other_classes_is_not_reused(cli, scenes):
    fit = f"fit --preset folder-protonet {scenes} --pretrain folder-protonet --pretrain_steps 2"
    with pytest.MonkeyPatch.context() as patch:
        settings = fewshot.presets.settings
        patch.setattr(fewshot.presets, "settings", lambda name: shortened(settings(name)))
        cli(f"{fit} --run_dir first")
        Path("lists/val.txt").write_text("c4\nc5"), Path("lists/test.txt").write_text("c2\nc3")
        cli(f"{fit} --run_dir second")
    assert len(list(Path().glob("folder-protonet-*"))) == 2
    with pytest.raises(InputError, match="data has changed"):
        cli("fit --run_dir first --trainer.max_steps 2")
    cli(f"fit --preset folder-protonet {scenes} --init_from first --run_dir third")
    with pytest.raises(InputError, match="chose the run's checkpoint"):
        cli("test --run_dir third")


def shortened(settings):
    settings["trainer"]["max_steps"], settings["data"]["init_args"]["val_episodes"] = 2, 2
    return settings


def test_a_renamed_resized_and_recompressed_copy_of_training_classes_is_not_scored(cli, scenes, capsys):
    cli(f"fit --preset folder-protonet {scenes} --run_dir run")
    for path in Path("scenes").glob("c[01245]/*"):
        (folder := Path("copy", f"new{path.parent.name}")).mkdir(parents=True, exist_ok=True)
        Image.open(path).resize((50, 50)).save(folder / f"x{path.stem}.jpg", quality=50)
    cli("test --run_dir run --data.root copy --data.classes null")
    assert "Left out 3 of the 5 classes, such as 'newc0'" in capsys.readouterr().out


def test_splits_that_share_classes_are_refused_unless_that_is_declared():
    class Known(Patterns):
        def load(self, split):
            return super().load("train")

    with pytest.raises(InputError, match="splits_share_classes"):
        trainer(1).fit(fewshot.ProtoNet(conv()), Known())
    Known.splits_share_classes = True
    (runner := trainer(1)).fit(learner := fewshot.ProtoNet(conv()), Known())
    assert runner.test(learner, Known(), verbose=False)[0]["test/accuracy"] > 0
