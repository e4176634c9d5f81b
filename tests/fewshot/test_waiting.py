"""What would make a GPU wait, counted on the CPU."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fewshot.adaptation.precision import exact_kernels
from fewshot.execution.batching import MetaGradient
from fewshot.interfaces.plan import Plan
from tests.helpers import METHODS, conv, patterns_for

# These read a value, give a result whose shape depends on values, or bring new values from the host.
WAITING = "_local_scalar_dense", "nonzero", "_unique2", "masked_select", "equal", "lift_fresh"


class Counted(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", [name for name in METHODS if name != "logistic"])
def test_a_step_neither_reads_from_the_device_nor_copies_to_it(name, monkeypatch):
    monkeypatch.setattr("fewshot.kernels.moments._POSITIONS_PER_PASS", 2**30)  # As on a GPU.
    learner = METHODS[name](conv)
    step, loader = MetaGradient(learner, learner.training_outcome, Plan(1)), patterns_for(learner, tasks_per_step=1)
    first, second = (loader.train_dataloader()[i] for i in range(2))
    step(first)
    with Counted() as counted:
        step(second)
    assert counted.calls["convolution"] and not {op: n for op, n in counted.calls.items() if op in WAITING}


def test_cudnn_takes_tf32_only_when_matrix_products_do():
    cudnn, gpu = torch.backends.cudnn, torch.device("cuda")
    with exact_kernels(gpu):
        assert (cudnn.allow_tf32, cudnn.deterministic) == (False, True)
    assert (cudnn.allow_tf32, cudnn.deterministic) == (True, False)
    torch.set_float32_matmul_precision("high")
    try:
        with exact_kernels(gpu):
            assert cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
