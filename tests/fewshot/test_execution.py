"""Fast paths against plain ones, on our networks and on users' own."""

import copy

import lightning
import pytest
import timm
import torch
import torch._inductor.config
from torch import nn
from torch.testing import assert_close

import datamodules
import fewshot
from fewshot.adaptation.forward import Conditioned
from fewshot.execution.batching import MetaGradient
from fewshot.interfaces.plan import Plan
from fewshot.kernels.convolution import convolve
from fewshot.kernels.moments import moments_and_pool
from fewshot.networks.block import ConvBlock
from tests.helpers import (
    METHODS,
    SHAPE,
    Patterns,
    assert_matches_finite_differences,
    conv,
    double,
    flat,
    patterns_for,
    trainer,
)


def float64_batch(data, number=0):
    batch = data.train_dataloader()[number]
    batch.drawn = double(batch.drawn)
    return batch


def sums(learner, batch, plan):
    return MetaGradient(learner, learner.training_outcome, plan)(batch)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, w: convolve(x, w, 1),
        lambda x, w: convolve(x, w, 2),
        lambda x, w: moments_and_pool(x * w.sum(), True),
    ],
)
def test_kernels_have_right_first_and_second_derivatives(kernel):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 2, 5, 4), (3, 2, 3, 3))]
    assert torch.autograd.gradcheck(kernel, inputs) and torch.autograd.gradgradcheck(kernel, inputs)


@pytest.mark.parametrize("outer", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("inner", [(0, None), (None, 0), (0, 0)])
def test_the_convolution_and_its_gradients_equal_the_stock_ones_under_nested_vmap(outer, inner):
    inputs = [
        torch.randn([2] * (o == 0) + [3] * (i == 0) + shape, dtype=torch.float64)
        for o, i, shape in zip(outer, inner, ([2, 2, 5, 4], [3, 2, 3, 3]), strict=True)
    ]

    def results(function):
        task = torch.func.grad_and_value(lambda x, w: function(x, w).sin().sum(), (0, 1))
        return torch.func.vmap(torch.func.vmap(task, inner), outer)(*inputs)

    assert_close(results(lambda x, w: convolve(x, w, 2)), results(lambda x, w: torch.conv2d(x, w, None, 2, 1)))


def test_moments_stay_accurate_over_a_million_values_far_from_zero():
    z = (100 + torch.randn(150, 4, 84, 84)).contiguous(memory_format=torch.channels_last)
    variance, mean = torch.var_mean(z.double(), (0, 2, 3), correction=0)
    assert_close(moments_and_pool(z, False)[:2], (mean.float(), variance.float()), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "network", [conv, lambda n: conv(n, strided=True), lambda n: fewshot.ResNet12(SHAPE, n, [3, 4])]
)
@pytest.mark.parametrize("name", ["maml", "protonet"])
def test_the_fused_block_equals_the_plain_one(network, name, monkeypatch):
    learner, batch = METHODS[name](network).double(), float64_batch(Patterns())
    for block in (module for module in learner.modules() if isinstance(module, ConvBlock)):
        nn.init.normal_(block.norm.weight)
    fused = sums(learner, batch, Plan(5))
    monkeypatch.setattr(ConvBlock, "fused", False)
    assert_close(fused, sums(learner, batch, Plan(1)))


@pytest.mark.parametrize("network", [conv, lambda: timm.create_model("test_efficientnet", in_chans=1)])
def test_each_normalisation_equals_stock_batch_norm(network):
    network, (x, _, queries, _) = network().double(), double(Patterns().episode("val", 0))
    stock = copy.deepcopy(network)
    assert_close(Conditioned(network, x, "running")(queries), stock.eval()(queries))
    assert_close(Conditioned(network, x, "transductive")(queries), stock.train()(queries))
    assert_close(Conditioned(network, x, "support")(x[:2]), stock(x)[:2])


@pytest.mark.parametrize("plan", [Plan(1), Plan(5), Plan(1, "traced")])
def test_recomputed_steps_give_the_stored_graphs_gradient(plan, monkeypatch):
    learner, batch = (
        fewshot.MAML(conv(3), inner_steps=3, adapt_norm=False).double(),
        float64_batch(Patterns()),
    )
    kept = sums(learner, batch, Plan(1))
    monkeypatch.setattr("fewshot.methods.maml.STEPS_KEPT_IN_MEMORY", 0)
    assert_close(sums(learner, batch, plan), kept)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (fewshot.MAML(fewshot.MLP(1, 1), inner_steps=2), datamodules.Sinusoid(tasks_per_step=3)),
        lambda: (
            fewshot.MAML(nn.Sequential(ConvBlock(1, 2, 2, True), nn.Flatten(), nn.Linear(32, 3))),
            Patterns(),
        ),
    ],
    ids=["mlp", "convolution"],
)
@pytest.mark.filterwarnings("error:The step could not be compiled")
def test_the_compiled_second_order_gradient_equals_the_eager_one(make):
    learner, data = make()
    if isinstance(data, Patterns) and torch.__version__ < (2, 7):
        pytest.skip("Inductor 2.6 cannot compile the pooling's scatter, so `compile` is refused there")
    compiled = MetaGradient(learner.double(), learner.meta_loss, Plan(5, "compiled"))
    for number in range(2):
        batch = float64_batch(data, number)
        assert_close(compiled(batch), sums(learner, batch, Plan(1)))
        with torch.no_grad():
            next(learner.parameters()).mul_(0.9)


class Wrapped(nn.Module):
    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layer, self.call = layer, call
        self.head, self.unused = nn.Linear(256, 3), nn.Linear(2, 2)
        self.head.bias.requires_grad = False

    def forward(self, x):
        return self.head(self.call(self.layer, x[:, 0]).contiguous().view(len(x), -1))


OWN = {
    "batch norm": lambda: Wrapped(nn.BatchNorm1d(16)),
    "attention": lambda: Wrapped(nn.TransformerEncoderLayer(16, 2, 8, dropout=0, batch_first=True)),
    "instance norm": lambda: Wrapped(nn.Sequential(nn.Linear(16, 16), nn.InstanceNorm1d(16, affine=True))),
    "group norm": lambda: Wrapped(nn.Sequential(nn.Linear(16, 16), nn.GroupNorm(4, 16))),
    "gru": lambda: Wrapped(nn.GRU(16, 16, batch_first=True), lambda layer, x: layer(x)[0]),
    "lstm": lambda: Wrapped(nn.LSTM(16, 16, batch_first=True), lambda layer, x: layer(x)[0]),
    "branch": lambda: Wrapped(nn.Tanh(), lambda layer, x: layer(x) if x.sum() > 0 else x),
    "numpy": lambda: Wrapped(nn.Tanh(), lambda layer, x: layer(torch.from_numpy(x.numpy()))),
}


@pytest.mark.parametrize("name", OWN)
def test_any_module_with_frozen_and_unused_weights_gets_the_exact_gradient(name):
    learner = fewshot.MAML(OWN[name](), inner_steps=2)
    frozen, data = learner.network.head.bias.clone(), Patterns()
    trainer(1).fit(learner, data)
    assert torch.equal(frozen, learner.network.head.bias)
    assert learner.plan.tasks_per_chunk > 1 or name not in ("batch norm", "group norm")
    assert_matches_finite_differences(learner.double(), double(data.episode("val", 0)), directions=1)
    assert_close(sums(learner, float64_batch(data), learner.plan), sums(learner, float64_batch(data), Plan(1)))


def test_a_module_with_two_names_and_tied_weights_adapts_and_is_put_back():
    network = nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)).double()
    network[3].weight, network[1].alias = network[2].weight, network[0]
    before = list(network.parameters())
    assert_matches_finite_differences(fewshot.MAML(network), double(datamodules.Sinusoid().episode("val", 0)))
    assert list(map(id, network.parameters())) == list(map(id, before))


def test_a_subclasss_own_adapt_is_what_gets_scored():
    class Zero(fewshot.MAML):
        def adapt(self, support_x, support_y):
            return torch.zeros_like

    learner, data = Zero(fewshot.MLP(1, 1)), datamodules.Sinusoid(test_episodes=1)
    [scores] = trainer().test(learner, data, verbose=False)
    assert scores["test/loss"] == pytest.approx(data.episode("test", 0).query_y.square().mean().item())
    with pytest.raises(TypeError, match="adapt_embedded"):
        type("Own", (fewshot.ProtoNet,), {"adapt": Zero.adapt})


def test_a_learner_trains_in_training_mode_and_ends_ready_to_use():
    learner, steps = fewshot.MAML(fewshot.MLP(1, 1), eval_inner_steps=4).eval(), []
    learner.on_before_backward = lambda loss: steps.append(learner.steps)
    trainer(1).fit(learner, datamodules.Sinusoid())
    assert (steps, learner.steps) == ([1], 4)


def test_weight_decay_spares_biases_and_learned_rates():
    learner = fewshot.MetaSGD(fewshot.MLP(1, 1, hidden=[]), weight_decay=0.1)
    [decayed] = learner.configure_optimizers().param_groups[0]["params"]
    assert decayed is learner.network.head.weight


def test_dropout_follows_the_episode_also_through_recomputed_steps(monkeypatch):
    learner = fewshot.MAML(Wrapped(nn.Dropout()), inner_steps=2).double()
    whole = sums(learner, float64_batch(Patterns(tasks_per_step=2)), Plan(1))[0]
    monkeypatch.setattr("fewshot.methods.maml.STEPS_KEPT_IN_MEMORY", 0)
    second, first = (sums(learner, float64_batch(Patterns(tasks_per_step=1), n), Plan(1))[0] for n in (1, 0))
    assert_close(flat(whole), flat(first) + flat(second))


def test_a_trace_follows_the_annealed_loss_and_a_setting_that_a_callback_changes():
    class Slower(lightning.Callback):
        def on_train_batch_start(self, trainer, learner, batch, index):
            learner.anneal = 0.9 if index < 50 else 0.7

    weights = {}
    for compile in (None, False):
        torch.manual_seed(0)
        learner = fewshot.MAMLPlusPlus(fewshot.MLP(1, 1, hidden=[4]), inner_steps=2, compile=compile)
        trainer(100, precision="64-true", callbacks=[Slower()]).fit(learner, datamodules.Sinusoid(tasks_per_step=2))
        weights[learner.plan.mode] = learner.state_dict()
    assert_close(weights["traced"], weights["eager"])


def test_evaluation_embeds_each_image_once():
    def images_seen(episodes):
        learner, rows = fewshot.ProtoNet(conv()), []
        learner.network.register_forward_hook(lambda _, __, output: rows.append(len(output)))
        trainer().test(learner, Patterns(test_episodes=episodes), verbose=False)
        return sum(rows)

    # One episode has 12 images, and the split 24 · 8. The checks before the first episode are the same in both.
    assert images_seen(300) - images_seen(1) in (24 * 8 - 12, 24 * 8 - 11)


def test_a_live_network_is_asked_for_at_loading(tmp_path):
    learner, fit = fewshot.MAML(OWN["batch norm"](), inner_steps=3), trainer(1)
    fit.fit(learner, Patterns())
    fit.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(fewshot.InputError, match="network="):
        fewshot.load(tmp_path / "a.ckpt")
    loaded = fewshot.load(tmp_path / "a.ckpt", network=OWN["batch norm"]())
    assert loaded.inner_steps == 3
    assert_close(loaded.state_dict(), learner.state_dict())


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("name", METHODS)
def test_a_timm_backbone_serves_under_every_method(name, frozen):
    options = {"pretrained": False, "head_std": None if name == "boil" else 0.0}
    learner = METHODS[name](lambda outputs: fewshot.Pretrained("test_resnet", outputs, frozen, 16, **options))
    before = copy.deepcopy(learner.network.backbone.state_dict())
    fit = trainer(2, limit_val_batches=0)
    if frozen and name in ("protonet", "matching", "maml-any", "reptile-any", "protomaml", "boil"):
        with pytest.raises(fewshot.InputError, match=r"no weight to (train|adapt)"):
            fit.fit(learner, Patterns())
        return
    fit.fit(learner, patterns_for(learner, tasks_per_step=1))
    assert all(map(torch.equal, before.values(), learner.network.backbone.state_dict().values())) == frozen
