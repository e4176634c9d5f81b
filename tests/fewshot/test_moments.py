"""The kernels in bfloat16. `test_execution.py` checks them in float64."""

import pytest
import torch
import torch.nn.functional as F

from fewshot.execution.compilation import capture
from fewshot.kernels.convolution import convolve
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
        fused = capture(fused, [torch.zeros_like(z).requires_grad_()], compile=False)
    *found, gradient = fused(z.requires_grad_())
    *expected, expected_gradient = run(stock, z.double())
    for x, y in zip(found, expected, strict=True):
        torch.testing.assert_close(x.double(), y, rtol=1e-5, atol=0)
    torch.testing.assert_close(gradient.double(), expected_gradient, rtol=0.02, atol=0.03)


@pytest.mark.parametrize(("side", "stride"), [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1)])
def test_the_bfloat16_weight_gradient_is_right_on_maps_smaller_than_the_filter(side, stride):
    x, weight = torch.randn(4, 6, 32, side, side).bfloat16(), torch.randn(32, 32, 3, 3).bfloat16()

    def gradients(function, x, weight):
        each = torch.func.grad(lambda w, x: function(x, w).square().sum())
        return torch.func.vmap(each, (None, 0))(weight, x), each(weight, x[0])

    found = gradients(lambda x, w: convolve(x, w, stride), x, weight)
    expected = gradients(lambda x, w: torch.conv2d(x, w, None, stride, 1), x.double(), weight.double())
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(found, expected, strict=True))
