"""A GPU against the CPU. `scripts/check_gpu.sh` runs these."""

import copy

import pytest
import torch
from torch import nn
from torch.export.passes import move_to_device_pass
from torch.testing import assert_close

import fewshot
from fewshot.execution.batching import MetaGradient
from fewshot.execution.cuda_graphs import record
from fewshot.interfaces.plan import Plan
from fewshot.serving.adapted import Adapted
from fewshot.serving.export import exported
from tests.helpers import METHODS, TRANSDUCTIVE, Patterns, command, conv, flat, patterns_for, stored, trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def graphed(monkeypatch):
    monkeypatch.setattr("fewshot.execution.choice.SHORTEST_TRACED_RUN", 1)


def fitted(make, accelerator, steps=3):
    torch.manual_seed(0)
    learner = make()
    trainer(steps, accelerator=accelerator, devices=1, precision="64-true").fit(learner, patterns_for(learner))
    return learner


def assert_same_on_both(make):
    cpu, gpu = fitted(make, "cpu"), fitted(make, "cuda")
    assert_close(cpu.state_dict(), gpu.state_dict(), rtol=1e-5, atol=1e-6, check_device=False)
    assert_close(cpu.scores.values, gpu.scores.values, rtol=1e-5, atol=1e-6)
    return gpu


@pytest.mark.parametrize("name", METHODS)
def test_a_cuda_graph_trains_as_the_cpu_does(name, graphed):
    learner = assert_same_on_both(lambda: METHODS[name](conv))
    # Newton's method stops when its gradient is small, which the host must read.
    assert learner.plan.mode == ("eager" if name == "logistic" else "traced")


def test_a_compiled_step_trains_as_the_cpu_does():
    def make():
        network = nn.Sequential(nn.Flatten(), nn.Linear(256, 8), nn.Tanh(), nn.Linear(8, 3))
        return fewshot.MAML(network, compile=next(wishes))

    wishes = iter([False, True])
    assert assert_same_on_both(make).plan.mode == "compiled"


def test_a_graph_follows_buffers_that_a_layer_writes_to(graphed):
    def make():
        return fewshot.ProtoNet(nn.Sequential(nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(256, 8))))

    assert_same_on_both(make)


def gradient(learner, batch, device, dtype, chunk=1, mode="eager", autocast=False):
    learner = copy.deepcopy(learner).to(device, dtype)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        step = MetaGradient(learner, learner.meta_loss, Plan(chunk, mode, device.type))
        return flat(step(batch.holding(batch.episodes.to(device, dtype)))[0]).cpu().double()


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["maml", "maml-any", "reptile-adam", "lstm", "protonet", "ridge"])
def test_a_gpu_is_as_near_to_float64_as_the_cpu_is(name, autocast):
    """With 64 filters cuDNN would choose TF32, whose error is hundreds of times float32's."""
    learner, errors = METHODS[name](lambda outputs: conv(outputs, filters=64)), {CPU: [], GPU: []}
    for batch in map(Patterns().train_dataloader().__getitem__, range(3)):
        exact = gradient(learner, batch, CPU, torch.float64)
        for device, found in errors.items():
            rounded = gradient(learner, batch, device, torch.float32, 5, autocast=autocast)
            found.append(((rounded - exact).norm() / exact.norm()).item())
    # The best of three, since rounding now and then flips a ReLU.
    assert min(errors[GPU]) < (2 if autocast else 20) * min(errors[CPU])


def test_a_graph_draws_each_tasks_own_dropout():
    learner, batch = fewshot.MAML(conv(3, dropout=0.3)), Patterns().train_dataloader()[0]
    assert_close(*(gradient(learner, batch, GPU, torch.float64, mode=mode) for mode in ("eager", "traced")))


def test_a_failed_capture_leaves_the_gpu_usable():
    def waits_only_when_captured(x):
        return [x * x.sum().item() if torch.cuda.is_current_stream_capturing() else x + 1]

    x = torch.ones(3, device=GPU)
    with pytest.raises(RuntimeError):
        record(waits_only_when_captured, [x])
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(3, device=GPU).lt(1).all()
    torch.cuda.empty_cache()
    assert record(lambda x: [2 * x], [x])(3 * x)[0].tolist() == [6, 6, 6]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_resumed_run_ends_on_the_same_weights(cli, omniglot, graphed, precision):
    fit = (
        f"fit --preset omniglot-fomaml --data.root {omniglot} --data.train_ways 8 --data.val_episodes 2 "
        f"--model.schedule constant --model.warmup 0 --trainer.accelerator gpu --trainer.precision {precision}"
    )
    for run, steps in (("whole", 6), ("parts", 3), ("parts", 6)):
        assert cli(f"{fit} --run_dir {run} --trainer.max_steps {steps}") == 0
    assert_close(stored("whole")["state_dict"], stored("parts")["state_dict"], rtol=0, atol=0)
    assert cli("test --run_dir whole --data.test_episodes 4 --trainer.accelerator cpu") == 0


@pytest.mark.parametrize("name", ["maml-any", "protonet"])
def test_a_learner_and_its_export_answer_alike_on_either_device(name, tmp_path):
    learner = METHODS[name](lambda outputs: conv(outputs, filters=64))
    trainer(2).fit(learner, Patterns())
    x, y, queries, _ = Patterns().episode("test", 0)
    with torch.no_grad():
        preprocessing = {"kind": "image", "channels": x.shape[1], "size": x.shape[2]}
        adapted = Adapted(learner, x, y)
        (tmp_path / "model.pt2").write_bytes(exported(adapted, [*"abc"], preprocessing, ".pt2"))
        expected, on_gpu = adapted(queries), Adapted(learner.to(GPU), x.to(GPU), y.to(GPU))
        assert_close(on_gpu(queries.to(GPU)).cpu(), expected, rtol=1e-4, atol=1e-4)
    moved = move_to_device_pass(torch.export.load(tmp_path / "model.pt2"), GPU).module()
    assert_close(moved(queries.to(GPU)).cpu(), expected, rtol=0.01, atol=0.05)  # Outside this package, it is TF32.


def test_episodes_of_varying_shape_and_transductive_heads_score_as_on_the_cpu():
    for make in (fewshot.ProtoNet, *TRANSDUCTIVE):
        learner, scores = make(conv()), []
        for accelerator in ("cpu", "cuda"):
            data = Patterns(ways=(2, 3), shots=(1, 2), query_imbalance=2.0)
            trainer(accelerator=accelerator, devices=1, precision="64-true").test(learner, data, verbose=False)
            scores.append(learner.scores.values["loss"])
        assert_close(*scores, rtol=1e-5, atol=1e-6)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_the_answer_of_one(omniglot, tmp_path):
    fit = f"fit --preset omniglot-fomaml --data.root {omniglot} --data.train_ways 4 --trainer.precision 64-true"
    for devices in (1, 2):
        options = f"--trainer.max_steps 100 --model.lr 1e-4 --data.val_episodes 3 --trainer.devices {devices}"
        job = command(*f"{fit} {options} --run_dir {tmp_path / str(devices)}".split())
        assert "as a CUDA graph" in job.communicate(timeout=240)[0] and job.returncode == 0
    assert_close(stored(tmp_path / "1")["state_dict"], stored(tmp_path / "2")["state_dict"], rtol=1e-5, atol=1e-6)
