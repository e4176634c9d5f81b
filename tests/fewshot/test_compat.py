"""Each patch of a private part of torch or Lightning still has something to hold on to, and is undone."""

import signal

import pytest
import torch
import torch.utils.checkpoint as checkpointing
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

import datamodules
import fewshot
from fewshot.compat import activation_checkpoints, functions, loops, slurm
from tests.helpers import conv, trainer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_is_repeated_within_its_surroundings(reentrant):
    before, passes = dict(vars(checkpointing)), []

    def block(x):
        passes.append(torch.is_autocast_enabled("cpu"))
        return x.sin().sin()

    with activation_checkpoints.recomputing_within(lambda: lambda: passes.append("entered") or torch.enable_grad()):
        y = checkpointing.checkpoint(block, torch.ones((), requires_grad=True), use_reentrant=reentrant)
    y.backward()
    assert passes == [False, "entered", False] and vars(checkpointing) == before


def test_only_a_network_with_code_of_the_users_may_checkpoint():
    own = type("Own", (nn.Identity,), {})()
    assert activation_checkpoints.may_checkpoint(nn.Sequential(own))
    assert not activation_checkpoints.may_checkpoint(nn.Sequential(conv(), nn.ReLU()))


def test_a_functions_passes_are_replaced_and_put_back():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: 2 * g)

    class Child(Double):
        pass

    def value_and_slope():
        y = Child.apply(x := torch.ones((), requires_grad=True))
        return y.item(), torch.autograd.grad(y, x)[0].item()

    with functions.with_passes(Child, lambda ctx, x: 3 * x, lambda ctx, g: 5 * g):
        assert value_and_slope() == (3, 5)
    assert value_and_slope() == (2, 2) and "forward" not in vars(Child)


def test_any_process_can_speak_as_the_first(monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 3)
    with loops.as_rank_zero():
        assert rank_zero_only(lambda: "said")() == "said"
    assert rank_zero_only(lambda: "said")() is None


def test_the_sigterm_broadcast_is_there_to_be_skipped():
    loop = (fitting := trainer()).fit_loop.epoch_loop
    if not hasattr(loop, "_broadcast_sigterm_tensor"):
        pytest.skip("this Lightning has no such broadcast")
    loops.skip_sigterm_broadcast(fitting)
    assert "_broadcast_sigterm_tensor" in vars(loop)


def test_early_stopping_follows_an_interval_of_one_step():
    loops.check_only_after_validation(stopper := EarlyStopping("val/loss", min_delta=99, patience=2))
    fitting = trainer(30, callbacks=[stopper], val_check_interval=1)
    fitting.fit(fewshot.MAML(fewshot.MLP(1, 1)), datamodules.Sinusoid(val_episodes=1))
    assert fitting.global_step == 3


def test_a_checkpoint_marked_between_steps_resumes_at_that_batch(tmp_path):
    learner, data, indices = fewshot.MAML(fewshot.MLP(1, 1)), datamodules.Sinusoid(), []
    (first := trainer(2, limit_val_batches=0)).fit(learner, data)
    first.save_checkpoint(path := tmp_path / "a.ckpt")
    loops.mark_between_steps(checkpoint := torch.load(path, weights_only=True), 2)
    torch.save(checkpoint, path)
    learner.on_train_batch_start = lambda batch, index: indices.append(index)
    trainer(4, limit_val_batches=0).fit(learner, data, ckpt_path=path)
    assert indices == [2, 3]


def test_only_fitting_resumes_from_a_slurm_checkpoint(tmp_path):
    (tmp_path / "hpc_ckpt_1.ckpt").touch()
    slurm.ignore_hpc_checkpoints(job := trainer(default_root_dir=tmp_path))
    found = {}
    for job.state.fn in ("fit", "test"):
        found[job.state.fn] = job._checkpoint_connector._hpc_resume_path
    assert found == {"fit": str(tmp_path / "hpc_ckpt_1.ckpt"), "test": None}


def test_slurms_warning_stops_an_evaluation_as_sigterm_does():
    job = trainer(plugins=[SLURMEnvironment()])
    job._signal_connector.register_signal_handlers()
    try:
        assert signal.getsignal(signal.SIGUSR1) is not signal.getsignal(signal.SIGTERM)
        slurm.stop_without_saving(job)
        assert signal.getsignal(signal.SIGUSR1) is signal.getsignal(signal.SIGTERM)
    finally:
        job._signal_connector.teardown()
