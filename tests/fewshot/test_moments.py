"""The fused statistics and pooling, in bfloat16. `test_execution.py` checks them in float64."""

import pytest
import torch
import torch.nn.functional as F

from fewshot.execution.compilation import capture
from fewshot.kernels.moments import moments_and_pool


def stock(z, pool):
    return z.mean((0, 2, 3)), z.var((0, 2, 3), correction=0), F.max_pool2d(z, 2)


@pytest.mark.parametrize("traced", [False, True])
def test_bfloat16_moments_and_their_gradient_match_stock_float64(traced):
    torch.manual_seed(0)
    z = (torch.randn(3, 7, 9, 4) + 2).bfloat16().permute(0, 3, 1, 2)
    # Scaled so that the statistics weigh as much in the gradient as the maxima do.
    vectors = [100 * torch.randn(4), 100 * torch.randn(4), torch.randn(3, 4, 3, 4).bfloat16()]

    def run(function, z):
        outputs = function(z, True)
        return *outputs, *torch.autograd.grad(
            outputs, z, [v.to(x.dtype) for v, x in zip(vectors, outputs, strict=True)]
        )

    def fused(z):
        return run(moments_and_pool, z)

    if traced:
        fused, _ = capture(fused, [torch.zeros_like(z).requires_grad_()], compile=False)
    *found, gradient = fused(z.requires_grad_())
    *expected, expected_gradient = run(stock, z.double())
    for x, y in zip(found, expected, strict=True):
        torch.testing.assert_close(x.double(), y, rtol=1e-5, atol=0)
    torch.testing.assert_close(gradient.double(), expected_gradient, rtol=0.02, atol=0.03)
