"""Users' own networks get the right meta-gradient from a default step, or are refused by name."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import datamodules
import fewshot
from fewshot.adaptation.double_backward import REPLACEMENTS
from fewshot.checks.second_derivatives import check_second_order
from fewshot.execution.batching import MetaGradient
from fewshot.execution.choice import PlanRequest, choose_step
from fewshot.interfaces.plan import Plan
from tests.helpers import Patterns, double, flat, trainer

RATE = 0.25
pytestmark = pytest.mark.filterwarnings("ignore")


def source(make):
    items = [(make(), i % 15) for i in range(75)]
    return datamodules.FromDataset(items, ways=4, shots=2, queries=1, tasks_per_step=3)


def vectors():
    return source(lambda: torch.randn(5))


def words():
    return source(lambda: torch.randint(6, (3,)))


class Around(nn.Module):
    def __init__(self, middle, call=lambda middle, h: middle(h)):
        super().__init__()
        self.first, self.middle, self.call, self.last = nn.Linear(5, 6), middle, call, nn.Linear(6, 4)

    def forward(self, x):
        return self.last(self.call(self.middle, self.first(x)).tanh())


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def plain_objective(network, episode):
    """The query loss after one step of stock SGD, which takes no second derivative."""
    x, y, queries, targets = double(episode)

    def logits(x):
        return network(**x).logits if isinstance(x, dict) else network(x)

    F.cross_entropy(logits(x), y).backward()
    torch.optim.SGD(network.parameters(), RATE).step()
    return F.cross_entropy(logits(queries), targets).item()


def assert_a_default_step_is_right(build, data, **options):
    network = build().double()
    start = copy.deepcopy(network.state_dict())
    learner = fewshot.MAML(network, inner_lr=RATE, optimizer="sgd", lr=1.0, **options)
    trainer(1, precision="64-true", limit_val_batches=0).fit(learner, data)
    gradient = {name: start[name] - weight.detach() for name, weight in network.named_parameters()}
    for _ in range(2):
        direction = {name: torch.randn_like(g) * (g != 0) for name, g in gradient.items()}

        def loss(step, task, direction=direction):
            (moved := build().double()).load_state_dict(start | {n: start[n] + step * v for n, v in direction.items()})
            return plain_objective(moved, data.episode("train", task))

        slope = np.mean([(loss(1e-6, i) - loss(-1e-6, i)) / 2e-6 for i in range(data.tasks_per_step)])
        assert flat(gradient.values()) @ flat(direction.values()) == pytest.approx(slope, rel=1e-5)
    return learner, gradient


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def block():
    return nn.Sequential(nn.Linear(6, 6), nn.GELU(), nn.Linear(6, 6))


def embedded(layer, features):
    return nn.Sequential(layer, nn.Flatten(), nn.Tanh(), nn.Linear(features, 4))


VECTORS = {
    "weight norm": lambda: Around(nn.utils.parametrizations.weight_norm(nn.Linear(6, 6), dim=1)),
    "hooked weight norm": lambda: Around(nn.utils.weight_norm(nn.Linear(6, 6))),
    "orthogonal": lambda: Around(nn.utils.parametrizations.orthogonal(nn.Linear(6, 6))),
    "checkpoint": lambda: Around(block(), lambda m, h: checkpoint(m, h, use_reentrant=False)),
    "reentrant checkpoint": lambda: Around(block(), lambda m, h: checkpoint_sequential(m, 2, h, use_reentrant=True)),
    "hard sigmoid in place": lambda: Around(nn.Sequential(nn.Hardswish(), nn.Linear(6, 6), nn.Hardsigmoid(True))),
    "layer norm": lambda: Around(nn.LayerNorm(6)),
    "rms norm and prelu": lambda: Around(nn.Sequential(nn.RMSNorm(6), nn.PReLU(6), nn.Mish())),
    "distances to itself": lambda: Around(
        Apply(lambda h: h * torch.cdist(x := h.view(-1, 3, 2), x).sum(2).repeat(1, 2))
    ),
    "standardised weights": lambda: Around(
        nn.Linear(6, 6, False), lambda m, h: h @ F.batch_norm(m.weight, None, None, training=True)
    ),
    "fixed statistics": lambda: Around(Apply(lambda h: F.batch_norm(h, h.new_ones(6), h.new_full((6,), 2)))),
    "distances": lambda: Around(nn.Linear(6, 6, bias=False), lambda m, h: -torch.cdist(h, m.weight)),
    "a sound function": lambda: Around(Apply(Cube.apply)),
}
WORDS = {
    "padding": lambda: embedded(nn.Embedding(6, 2, padding_idx=-2), 6),
    "sparse": lambda: embedded(nn.Embedding(6, 2, sparse=True), 6),
    "bag": lambda: embedded(nn.EmbeddingBag(6, 5, mode="sum", padding_idx=4), 5),
}


@pytest.mark.parametrize("name", VECTORS | WORDS)
def test_a_default_step_has_the_gradient_of_finite_differences(name):
    _, gradient = assert_a_default_step_is_right((VECTORS | WORDS)[name], vectors() if name in VECTORS else words())
    assert all(g.any() for g in gradient.values())
    assert name not in ("padding", "bag") or gradient["0.weight"].any(1).tolist() == [1, 1, 1, 1, 0, 1]


def test_checkpointing_repeats_batch_norm_with_the_tasks_statistics():
    body = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.BatchNorm1d(6))
    network, data = Around(body), vectors()
    for method in (fewshot.MAML, fewshot.ProtoNet):
        states = []
        for call in (network.call, lambda m, h: checkpoint(m, h, use_reentrant=False)):
            learner = method(copy.deepcopy(network), optimizer="sgd", lr=0.1)
            learner.network.call = call
            trainer(2, precision="64-true", limit_val_batches=0).fit(learner, data)
            states.append(learner.state_dict())
        assert_close(*states)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("last", [False, True])
def test_the_mended_bag_equals_the_stock_one(mode, last):
    weight, ids, offsets = (
        torch.randn(7, 3),
        torch.tensor([1, 2, 0, 0, 4, 6, 2]),
        torch.tensor([0, 2, 2, 4, 7][: 4 + last]),
    )
    options = {"mode": mode, "include_last_offset": last, "padding_idx": 0}
    options["per_sample_weights"] = torch.rand(7) if mode == "sum" else None
    assert_close(
        REPLACEMENTS[F.embedding_bag](ids, weight, offsets, **options), F.embedding_bag(ids, weight, offsets, **options)
    )


def test_maml_on_a_bert_with_dict_items_is_right():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}
    config = BertConfig(vocab_size=9, max_position_embeddings=4, num_labels=4, **sizes, **quiet)
    items = [
        {"input_ids": [*torch.randint(1, 9, (3,)).tolist(), 0], "attention_mask": [1, 1, 1, 0], "labels": i % 15}
        for i in range(75)
    ]
    data = datamodules.FromDataset(items, ways=4, queries=1, tasks_per_step=2, test_episodes=2)
    learner, _ = assert_a_default_step_is_right(lambda: BertForSequenceClassification(config), data)
    trainer(precision="64-true").test(learner, data, verbose=False)
    assert not learner.transductive and learner.scores.values["accuracy"].shape == (2, 2)


def test_mobilenet_v3s_blocks_train():
    def build():
        squeeze = torchvision.ops.SqueezeExcitation(2, 2, scale_activation=nn.Hardsigmoid)
        return nn.Sequential(nn.Conv2d(1, 2, 8, 8), nn.Hardswish(), squeeze, nn.Flatten(), nn.Linear(8, 3))

    assert_a_default_step_is_right(build, Patterns(tasks_per_step=2))


def cube_with(backward):
    return type("Custom", (Cube,), {"backward": staticmethod(backward)})


class Rounded(torch.autograd.Function):
    """A kernel that works in float32, and keeps its derivative as a constant."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.float().cos()
        return x.float().sin().to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


MIX = torch.eye(6).roll(1, 0)
WRONG = {
    "float32 inside": Rounded.apply,
    "float32 only": cube_with(
        torch.autograd.function.once_differentiable(lambda ctx, g: Cube.backward(ctx, g @ MIX @ MIX.T))
    ).apply,
    "once differentiable": cube_with(torch.autograd.function.once_differentiable(Cube.backward)).apply,
    "a detached factor": cube_with(lambda ctx, g: 3 * ctx.saved_tensors[0].detach() ** 2 * g).apply,
    "one percent": cube_with(
        lambda ctx, g: 3 * (0.99 * (x := ctx.saved_tensors[0]) + 0.01 * x.detach()) ** 2 * g
    ).apply,
    "a hook": lambda x: ((y := x.sin()).requires_grad and y.register_hook(torch.Tensor.detach), y)[1],
    "no derivative": lambda x: x * F.multi_margin_loss(x, torch.zeros(len(x)).long(), reduction="none")[:, None],
}


@pytest.mark.parametrize("name", WRONG)
def test_a_layer_with_a_wrong_second_derivative_is_named_and_first_order_still_works(name):
    # Another layer's deliberate stop of the gradient must not hide it.
    network = Around(nn.Sequential(Apply(lambda x: x + (x.round() - x).detach()), nn.Linear(6, 6), Apply(WRONG[name])))
    with pytest.raises(fewshot.InputError, match=r"second derivative of .*network\.middle\.2"):
        trainer(1).fit(fewshot.MAML(network), vectors())
    before = flat(network.parameters())
    trainer(1, limit_val_batches=0).fit(fewshot.FOMAML(network), vectors())
    assert not torch.equal(before, flat(network.parameters()))


def test_so_is_a_function_in_a_head_or_a_loss():
    class Stepping(fewshot.EmbeddingLearner):
        def adapt_embedded(self, support, support_y):
            with torch.enable_grad():
                w = torch.full((4, 4), 0.1, requires_grad=True)
                [g] = torch.autograd.grad(
                    self.loss(WRONG["a detached factor"](support @ w), support_y), w, create_graph=True
                )
            return lambda queries: queries @ (w - g)

    class Robust(fewshot.MAML):
        def loss(self, predictions, targets):
            return super().loss(WRONG["once differentiable"](predictions), targets)

    for method in (Stepping, Robust):
        with pytest.raises(fewshot.InputError, match=r"second derivative of .* in the method or its loss"):
            trainer(1, limit_val_batches=0).fit(method(Around(nn.Tanh())), vectors())


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Averaging(nn.Module):
    mean = torch.zeros(())

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
        return x - self.mean


class Skipping(nn.Sequential):
    def forward(self, x):
        return self[random.random() < 0.5](x) if random.random() < 0.7 else x


CHOSEN = {
    "straight through": lambda: Apply(lambda x: x + (x.sign() - x).detach()),
    "stopped scale": lambda: Apply(lambda x: x / x.detach().norm(dim=1, keepdim=True)),
    "reversal": lambda: Apply(Reversed.apply),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
    "dropout": lambda: nn.Sequential(nn.Dropout(), nn.RReLU()),
    "float32": lambda: Apply(lambda x: x.float().softmax(1).to(x.dtype) @ torch.eye(6)),
    "noise": lambda: Apply(lambda x: x * (1 + 0.1 * np.random.rand() * random.random())),
    "attention beside float32": lambda: Apply(
        lambda x: F.scaled_dot_product_attention(*[x.float().view(-1, 1, 3, 2)] * 3).flatten(1)
    ),
    "a running mean": lambda: Averaging(),
    "stochastic depth": lambda: Skipping(nn.BatchNorm1d(6), nn.BatchNorm1d(6)),
    "scripted": lambda: torch.jit.script(block()),
}


@pytest.mark.parametrize("name", CHOSEN)
def test_the_checks_raise_no_false_alarm_and_leave_no_trace(name):
    learner, batch = fewshot.MAML(Around(CHOSEN[name]())), vectors().train_dataloader()[0]

    def state():
        return (
            copy.deepcopy(learner.state_dict()),
            torch.get_rng_state(),
            torch.tensor(np.random.get_state()[1].astype(int)),
            hash(random.getstate()),
        )

    before, weights = state(), list(map(id, learner.parameters()))
    check_second_order(learner, learner.meta_loss, batch)
    step = choose_step(learner, learner.meta_loss, batch, 1, PlanRequest.of(learner))
    assert_close(state(), before, rtol=0, atol=0)
    assert "mean" not in vars(learner.network.middle)
    assert flat(step(batch)[0]).isfinite().all()
    assert list(map(id, learner.parameters())) == weights and all(w.grad is None for w in learner.parameters())


def test_a_fault_of_batching_that_a_head_of_zeros_hides_is_found():
    network = Around(nn.LayerNorm(6))
    nn.init.zeros_(network.last.weight)
    learner = fewshot.MAML(network)
    trainer(1, limit_val_batches=0).fit(learner, data := vectors())
    batched, looped = (MetaGradient(learner, learner.meta_loss, Plan(n)) for n in (learner.plan.tasks_per_chunk, 1))
    nn.init.normal_(network.last.weight)
    learner.inner_lr = RATE
    assert_close(batched(data.train_dataloader()[0]), looped(data.train_dataloader()[0]))


def test_a_weight_that_is_read_through_a_private_list_is_named():
    network = Around(nn.Linear(6, 6))
    held = [network.middle.weight]
    network.call = lambda _, h: h @ held[0]
    with pytest.raises(fewshot.InputError, match=r"`middle\.weight` through a reference"):
        trainer(1).fit(fewshot.Reptile(network), vectors())
    assert flat(network.parameters()).isfinite().all()


@pytest.mark.parametrize("method", [fewshot.MAML, fewshot.Reptile, fewshot.Joint, fewshot.ProtoNet])
@pytest.mark.parametrize("form", ["spread dict", "whole dict", "spread tuple"])
def test_nested_inputs_and_outputs_train_as_one_tensor_does(method, form):
    class Spread(nn.Linear):
        def forward(self, a, b):
            return super().forward(torch.cat([a, b], 1)), "anything"

    class Whole(nn.Linear):
        def forward(self, x):
            return {"hidden": x["a"], "logits": super().forward(torch.cat([x["a"], x["b"]], 1))}

    rows, states = torch.randn(75, 5), []
    split = (lambda x: (x[:2], x[2:])) if "tuple" in form else lambda x: {"a": x[:2], "b": x[2:]}
    for kind, shape in ((nn.Linear, lambda x: x), (Whole if "whole" in form else Spread, split)):
        torch.manual_seed(0)
        learner = method(kind(5, 4), **{"inner_batch": 3} if method is fewshot.Reptile else {})
        data = datamodules.FromDataset(
            [(shape(x), i % 15) for i, x in enumerate(rows)], ways=4, queries=2, val_episodes=3
        )
        trainer(2).fit(learner, data)
        states.append((learner.state_dict(), learner.scores.values))
    assert_close(*states)


def test_an_error_or_a_nan_in_the_users_code_is_raised_from_there():
    for function, error in ((lambda x: x @ torch.ones(7, 7), RuntimeError), (torch.log, FloatingPointError)):
        with pytest.raises(error) as caught:
            trainer(1).fit(fewshot.MAML(Around(Apply(function))), vectors())
        assert any(str(entry.path) == __file__ and entry.name == "forward" for entry in caught.traceback)
    with pytest.raises(fewshot.InputError, match="episode 0 holds NaN"):
        trainer(1).fit(fewshot.MAML(Around(nn.Tanh())), source(lambda: torch.full((5,), torch.nan)))
    with pytest.raises(fewshot.InputError, match="inner_lr"):
        trainer(1).fit(fewshot.MAML(Line(1, 1), inner_lr=1e3, inner_steps=9), datamodules.Sinusoid())


class Line(nn.Linear):
    """A user's class, with nothing wrong in it."""
