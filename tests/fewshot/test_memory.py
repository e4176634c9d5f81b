"""Peak memory against inner steps and tasks."""

import torch
import torch._inductor.config
from torch import nn

import fewshot
from fewshot.execution.batching import MetaGradient
from fewshot.interfaces.plan import Plan
from fewshot.networks.block import ConvBlock
from tests.helpers import (
    Patterns,
    conv,
    trainer,
)


def peak_bytes(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max().item()


def training_peak(network, steps, tasks, mode):
    learner = fewshot.MAML(network, inner_steps=steps)
    batch = Patterns(shots=6, tasks_per_step=tasks).train_dataloader()[0]
    gradient = MetaGradient(learner, learner.meta_loss, Plan(1, mode))
    if mode == "traced":
        gradient(batch)
    return peak_bytes(lambda: gradient(batch))


def test_memory_hardly_grows_with_inner_steps_or_tasks():
    few, more_steps, more_tasks = (training_peak(conv(3), *size, "eager") for size in ((5, 1), (16, 1), (5, 3)))
    assert max(more_steps, more_tasks) < 1.5 * few


def test_a_trace_keeps_no_activations_of_recomputed_steps(monkeypatch):
    monkeypatch.setattr("fewshot.methods.maml.STEPS_KEPT_IN_MEMORY", 0)
    network = nn.Sequential(ConvBlock(1, 16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))
    assert training_peak(network, 5, 1, "traced") < 1.2 * training_peak(network, 1, 1, "traced")


def test_evaluation_memory_is_flat_in_steps():
    def peak(steps):
        learner = fewshot.MAML(conv(3), inner_steps=steps)
        return peak_bytes(lambda: trainer().validate(learner, Patterns(), verbose=False))

    assert peak(20) < 1.2 * peak(2)
