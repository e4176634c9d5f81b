"""Checking that a network really uses the weights that the inner loop gives it."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import nn

from datamodules import InputError
from datamodules.sampling.nested import Nested
from fewshot.adaptation.forward import run_network
from fewshot.adaptation.normalisation import Measured
from fewshot.adaptation.probing import probing
from fewshot.adaptation.task import Weights
from fewshot.recipes.ownership import is_stock


def require_replaceable(network: nn.Module, x: Nested, weights: Weights) -> None:
    """Refuse a network that reads a weight through a list or closure of its own, or again in its backward pass.

    Such a weight would silently stay as it was. It is found by making the original NaN for a moment.
    """

    def reads(names: Sequence[str]) -> bool:
        copies = {name: weight.detach().clone().requires_grad_() for name, weight in weights.items()}
        originals = [(weights[name], weights[name].data, weights[name].grad) for name in names]
        try:
            for weight, data, _ in originals:
                weight.data, weight.grad = torch.full_like(data, math.nan), None
            with probing(network), suppress(Exception):  # Any error shows again in the first step.
                output = run_network(network, x, Measured(), copies)
                gradients = torch.autograd.grad(output.sum(), list(copies.values()), materialize_grads=True)
                return any(tensor.isnan().any() for tensor in (output, *gradients))
            return False
        finally:
            for weight, data, gradient in originals:
                weight.data, weight.grad = data, gradient

    with torch.inference_mode(False), torch.enable_grad():
        if is_stock(network) or not reads(names := list(weights)) or reads([]):
            return
        while len(names) > 1:
            half = len(names) // 2
            names = names[:half] if reads(names[:half]) else names[half:]
    raise InputError(
        f"The network reads the weight `{names[0]}` through a reference of its own, such as a list, a closure or a "
        "custom backward pass, so the inner loop cannot replace it. Read it from its layer within `forward`."
    )
