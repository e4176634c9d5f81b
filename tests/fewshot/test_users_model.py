"""The user's model stays the user's: its statistics, what is frozen, its hooks, and the weights that it starts from."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import datamodules
import fewshot
from tests.helpers import Patterns, conv, trainer


def pretrained(outputs=3):
    network = nn.Sequential(nn.Flatten(), nn.Linear(256, 6), nn.BatchNorm1d(6), nn.Linear(6, outputs))
    for _ in range(5):
        network(5 * torch.randn(50, 256))
    return network


@pytest.mark.parametrize("method", [fewshot.ProtoNet, fewshot.MAML])
def test_a_pretrained_network_keeps_and_uses_its_statistics(method, tmp_path):
    network, (x, _, queries, _) = pretrained(), Patterns().episode("val", 0)
    stock = copy.deepcopy(network).eval()
    (fit := trainer(3)).fit(learner := method(network, lr=0.0), Patterns())
    assert_close(network.state_dict(), stock.state_dict())
    fit.save_checkpoint(tmp_path / "a.ckpt")
    for each in (learner, fewshot.load(tmp_path / "a.ckpt", network=copy.deepcopy(stock))):
        assert_close(each.conditioned(x)(queries), stock(queries))
    trainer(1).fit(learner := method(network, lr=0.0, keep_statistics=False), Patterns())
    assert not torch.allclose(learner.conditioned(x)(queries), stock(queries), atol=1e-2)


def test_statistics_that_a_run_estimates_itself_go_on_changing_at_the_layers_momentum():
    network, data = (
        nn.Sequential(nn.Flatten(), nn.Linear(256, 4), nn.BatchNorm1d(4, momentum=0.3)),
        Patterns(tasks_per_step=1),
    )
    stock, learner = copy.deepcopy(network), fewshot.ProtoNet(network, lr=0.0)
    for _ in range(2):
        trainer(1).fit(learner, data)
        stock(torch.cat(data.episode("train", 0)[::2]))
    assert_close(network[2].running_mean, stock[2].running_mean)


@pytest.mark.parametrize("freeze", [lambda part: part.requires_grad_(False), nn.Module.eval])
def test_a_frozen_part_keeps_its_statistics_while_the_rest_learn_theirs(freeze):
    learner = fewshot.ProtoNet(conv())
    freeze(learner.network.blocks[0])
    trainer(2).fit(learner, Patterns())
    assert [bool(block.norm.running_mean.any()) for block in learner.network.blocks] == [False, True, True, True]


def test_freezing_survives_loading(tmp_path):
    network = conv(3)
    network.blocks[1].requires_grad_(False)
    (fit := trainer(1)).fit(learner := fewshot.MetaSGD(network, inner_lr=0.3), Patterns())
    fit.save_checkpoint(tmp_path / "a.ckpt")
    loaded, (x, y, queries, _) = fewshot.load(tmp_path / "a.ckpt"), Patterns().episode("val", 0)
    assert [w.requires_grad for w in loaded.parameters()] == [w.requires_grad for w in learner.parameters()]
    assert torch.equal(loaded.adapt(x, y)(queries), learner.adapt(x, y)(queries))


def test_batch_norm_over_one_example_is_refused():
    learner = fewshot.Reptile(nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), inner_batch=1)
    with pytest.raises(fewshot.InputError, match="single example"):
        trainer(1).fit(learner, datamodules.Sinusoid())


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Conv2d(base.in_channels, base.out_channels, 1)

    def forward(self, x):
        return self.base(x) + self.extra(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.conv.register_forward_hook(lambda _, __, output: output.sin()),
        lambda block: block.norm.register_forward_pre_hook(lambda _, args: args[0] ** 2),
        lambda block: setattr(block, "conv", LowRank(block.conv)),
        lambda block: setattr(block, "conv", nn.Conv2d(6, 6, 5, padding=2)),
        lambda block: setattr(block, "norm", nn.GroupNorm(2, 6)),
    ],
)
def test_a_changed_block_runs_as_it_was_changed(change):
    network, (x, _, queries, _) = conv(3), Patterns().episode("val", 0)
    change(network.blocks[1])
    assert_close(
        fewshot.MAML(network, normalisation="transductive").conditioned(x)(queries),
        network(queries),
        rtol=1e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize("form", ["state dict", "wrapped.pt", "lightning.ckpt", "tutorial.pth", "weights.safetensors"])
def test_init_from_copies_what_matches_and_reports_the_rest(form, tmp_path):
    theirs, learner = (
        pretrained(outputs=9).state_dict(),
        fewshot.ProtoNet(nn.Sequential(*pretrained()[:3], nn.Linear(6, 3))),
    )
    source = theirs if form == "state dict" else tmp_path / form
    torch.save({f"module.{name}": x for name, x in theirs.items()}, tmp_path / "wrapped.pt")
    torch.save(
        {"epoch": 3, "state_dict": {f"model.{name}": x for name, x in theirs.items()}}, tmp_path / "lightning.ckpt"
    )
    twice = {
        f"{wrapper}.{name}": x * i
        for i, wrapper in ((1, "_orig_mod.module.net"), (2, "ema"))
        for name, x in theirs.items()
    }
    torch.save({"optimizer": {"state": {0: torch.ones(6)}}, "model_state_dict": twice}, tmp_path / "tutorial.pth")
    safetensors.torch.save_file(theirs, tmp_path / "weights.safetensors")
    matched = fewshot.init_from(learner, source)
    assert matched.fresh == ["3.weight", "3.bias"] and len(matched.unused) >= 2 and "3.weight, 3.bias" in str(matched)
    assert_close(learner.network[:3].state_dict(), {name: x for name, x in theirs.items() if name[0] != "3"})
    with pytest.raises(fewshot.InputError, match="no weight has the same name and shape"):
        fewshot.init_from(fewshot.ProtoNet(conv()), source)


def test_a_pass_that_sizes_a_head_is_no_pretraining():
    network = conv()
    network(torch.zeros(1, 1, 16, 16))
    trainer(1).fit(fewshot.ProtoNet(network), Patterns())
    assert network.blocks[0].norm.running_mean.all()


def test_a_weights_gradient_hook_runs_once():
    moves = []
    for factor in (None, 0.25):
        torch.manual_seed(0)
        before = (layer := nn.Linear(1, 1)).weight.item()
        if factor:
            layer.weight.register_hook(lambda gradient, factor=factor: factor * gradient)
        trainer(1, limit_val_batches=0).fit(fewshot.MAML(layer, optimizer="sgd", lr=0.1), datamodules.Sinusoid())
        moves.append(layer.weight.item() - before)
    assert moves[1] == pytest.approx(0.25 * moves[0], rel=1e-4)


def test_what_was_changed_after_building_is_loaded_or_asked_for(tmp_path):
    learner = fewshot.MAML(fewshot.MLP(1, 1))
    learner.network.body[1], learner.inner_steps = nn.Tanh(), 3
    (fit := trainer(1, limit_val_batches=0)).fit(learner, datamodules.Sinusoid())
    fit.save_checkpoint(path := tmp_path / "a.ckpt")
    with pytest.raises(fewshot.InputError, match="network="):
        fewshot.load(path)
    assert [fewshot.load(path, network=learner.network, **x).inner_steps for x in ({}, {"inner_steps": 2})] == [3, 2]
