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
    # From torch 2.9 there are newer switches. Once a program has set one, reading an older one is an error.
    newer = [getattr(cudnn, name) for name in ("conv", "rnn") if hasattr(cudnn, "conv")]
    precisions, deterministic = [switch.fp32_precision for switch in newer], cudnn.deterministic
    if newer:
        allowed, for_products = precisions[0] == "tf32", torch.backends.cuda.matmul.fp32_precision == "tf32"
    else:
        allowed, for_products = cudnn.allow_tf32, torch.get_float32_matmul_precision() != "highest"
    cudnn.allow_tf32, cudnn.deterministic = for_products, deterministic or not cudnn.benchmark
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.deterministic = allowed, deterministic
        for switch, precision in zip(newer, precisions, strict=True):
            switch.fp32_precision = precision


def cpu_has_bfloat16() -> bool:
    """Without these instructions, it is emulated, and slower than float32."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def usable_device(name: str) -> torch.device:
    if str(name).startswith("mps"):
        raise InputError("Apple's MPS lacks the float64 that the head is fitted in. Set the device to cpu.")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {name}: {str(error).splitlines()[0]}") from error
