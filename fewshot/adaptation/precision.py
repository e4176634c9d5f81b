"""Devices, and the arithmetic that tasks run in on them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.backends import cudnn

from datamodules.errors import InputError


@contextmanager
def exact_kernels(device: torch.device) -> Iterator[None]:
    """Have cuDNN work in real float32, and give the same answer every time.

    By default it rounds inputs to TF32's ten bits, an error that a gradient through a gradient magnifies. Here it
    does so only if `torch.set_float32_matmul_precision` lets matrix products, and picks kernels that sum in any
    order only under `cudnn.benchmark`.
    """
    if device.type != "cuda":
        yield
        return
    before = cudnn.allow_tf32, cudnn.deterministic
    cudnn.allow_tf32 = torch.get_float32_matmul_precision() != "highest"
    cudnn.deterministic = cudnn.deterministic or not cudnn.benchmark
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.deterministic = before


def cpu_has_bfloat16() -> bool:
    """Without these instructions, it is emulated, and slower than float32."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def usable_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {name}: {str(error).splitlines()[0]}") from error
