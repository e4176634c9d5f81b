"""Muon against torch's own, and AdamW for whatever is not a filter."""

import copy

import pytest
import torch
from torch.testing import assert_close

import fewshot
from fewshot.training.muon import Muon


def descend(optimizer, weights, gradients):
    for gradient in gradients:
        for weight in weights:
            weight.grad = gradient.flatten()[: weight.numel()].view_as(weight).clone()
        optimizer.step()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon to compare with")
@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (16, 1, 3, 3)])
def test_filters_move_as_under_torchs_muon_and_the_rest_as_under_adamw(shape):
    torch.manual_seed(0)
    filters, bias, gradients = torch.randn(shape), torch.randn(5), torch.randn(4, *shape)
    start, matrix, stock_bias = filters.flatten(1).clone(), filters.flatten(1).clone(), bias.clone()
    options = {"lr": 0.1, "weight_decay": 0.1}
    descend(Muon([filters, bias], [filters], **options), [filters, bias], gradients)
    descend(torch.optim.Muon([matrix], momentum=0.9, adjust_lr_fn="match_rms_adamw", **options), [matrix], gradients)
    descend(torch.optim.AdamW([stock_bias], **options), [stock_bias], gradients)
    # Torch orthogonalises in bfloat16.
    assert (filters.flatten(1) - matrix).norm() < 0.02 * (matrix - start).norm()
    assert_close(bias, stock_bias)


def test_learned_rates_in_the_shape_of_filters_are_not_filters():
    learner = fewshot.MetaSGD(fewshot.Conv4((1, 16, 16), 5, filters=2), optimizer="muon")
    assert learner.configure_optimizers().filters == {block.conv.weight for block in learner.network.blocks}


def test_a_reloaded_state_continues_identically():
    torch.manual_seed(0)
    weights, gradients = [torch.randn(8, 4, 3, 3), torch.randn(5)], torch.randn(4, 288)
    descend(first := Muon(weights, weights[:1]), weights, gradients[:2])
    second = Muon(copies := copy.deepcopy(weights), copies[:1])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    descend(first, weights, gradients[2:])
    descend(second, copies, gradients[2:])
    assert_close(weights, copies, rtol=0, atol=0)
