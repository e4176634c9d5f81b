"""MAML and its relatives, against finite differences, derivations and learn2learn."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import datamodules
import fewshot
from tests.helpers import Patterns, assert_matches_finite_differences, conv, double, flat, meta_gradient, trainer

CASES = {
    "mlp": lambda: (fewshot.MLP(1, 1, hidden=[8, 8]), datamodules.Sinusoid()),
    "pooled": lambda: (conv(3), Patterns()),
    "strided": lambda: (conv(3, strided=True), Patterns()),
}


@pytest.fixture(params=CASES)
def case(request):
    network, data = CASES[request.param]()
    for name, weight in network.named_parameters():
        if "norm" in name:
            nn.init.normal_(weight)  # Negative scales take another route through the fused block.
    return network.double(), double(data.episode("val", 0))


@pytest.mark.parametrize("normalisation", ["support", "transductive", "running"])
@pytest.mark.parametrize("steps", [2, 7])
def test_the_meta_gradient_equals_finite_differences(case, normalisation, steps):
    learner = fewshot.MAML(case[0], inner_steps=steps, inner_lr=0.02, normalisation=normalisation).eval()
    assert_matches_finite_differences(learner, case[1])


@pytest.mark.parametrize("method", [fewshot.MetaSGD, fewshot.MAMLPlusPlus])
def test_learned_rates_have_the_right_gradient_too(case, method):
    assert_matches_finite_differences(method(case[0], inner_steps=6, inner_lr=0.02).double(), case[1])


def test_the_first_order_gradient_is_the_query_gradient_after_a_stock_sgd_step(case):
    network, (x, y, queries, targets) = case
    stock, loss = (
        copy.deepcopy(network),
        nn.functional.mse_loss if y.is_floating_point() else nn.functional.cross_entropy,
    )
    loss(stock(x), y).backward()
    torch.optim.SGD(stock.parameters(), 0.05).step()
    expected = flat(torch.autograd.grad(loss(stock(queries), targets), list(stock.parameters())))
    first, second = (
        meta_gradient(m(network, inner_lr=0.05, normalisation="transductive"), case[1])
        for m in (fewshot.FOMAML, fewshot.MAML)
    )
    assert_close(first, expected)
    assert (second - expected).norm() > 0.01 * expected.norm()


@pytest.mark.parametrize("method", ["MAML", "FOMAML", "MetaSGD"])
def test_it_equals_learn2learn(case, method):
    algorithms = pytest.importorskip("learn2learn", reason="scripts/test.sh installs learn2learn").algorithms
    network, (x, y, queries, targets) = case
    ours = getattr(fewshot, method)(network, inner_steps=3, inner_lr=0.03125, normalisation="transductive")
    reference = algorithms.MetaSGD if method == "MetaSGD" else algorithms.MAML
    theirs = reference(copy.deepcopy(network), lr=0.03125, first_order=method == "FOMAML").double()
    clone = theirs.clone()
    for _ in range(3):
        clone.adapt(ours.loss(clone(x), y))
    expected = torch.autograd.grad(ours.loss(clone(queries), targets), list(theirs.parameters()))
    assert_close(meta_gradient(ours, case[1]), flat(expected))


def test_one_step_is_the_query_gradient_through_i_minus_alpha_h():
    network, episode = (
        fewshot.MLP(1, 1, hidden=[5], activation="tanh").double(),
        double(datamodules.Sinusoid().episode("val", 0)),
    )

    def loss(theta, x, y):
        w1, b1, w2, b2 = theta.split([5, 5, 5, 1])
        return (((x * w1 + b1).tanh() @ w2 + b2 - y[:, 0]) ** 2).mean()

    theta = flat(network.parameters())
    adapted = theta - 0.1 * torch.func.grad(loss)(theta, *episode[:2])
    g, hessian = torch.func.grad(loss)(adapted, *episode[2:]), torch.func.hessian(loss)(theta, *episode[:2])
    assert_close(meta_gradient(fewshot.MAML(network, inner_lr=0.1), episode), g - 0.1 * hessian @ g)
    assert_close(meta_gradient(fewshot.FOMAML(network, inner_lr=0.1), episode), g)


def test_anil_is_maml_on_the_head_and_embeds_the_support_once():
    learner, passes = fewshot.ANIL(conv(), outputs=3, inner_steps=7, inner_lr=0.3).double(), []
    x, y, queries, _ = episode = double(Patterns().episode("val", 0))
    nn.init.normal_(learner.head.weight)
    assert_matches_finite_differences(learner, episode)
    embed = learner.conditioned(x)
    expected = fewshot.MAML(learner.head, inner_steps=7, inner_lr=0.3).adapt(embed(x), y)(embed(queries))
    learner.network.register_forward_hook(lambda *_: passes.append(1))
    assert_close(learner.adapt(x, y)(queries), expected)
    assert len(passes) == 2


@pytest.mark.parametrize(("progress", "share"), [(0, 0.2), (0.05, 0.1), (0.5, 0.006)])
def test_maml_plus_plus_weighs_its_steps_as_published(progress, share):
    learner, episode = fewshot.MAMLPlusPlus(conv(3)).double(), double(Patterns().episode("val", 0))
    learner.progress.fill_(progress)
    losses = []
    for steps in range(1, 6):
        plain = fewshot.MAML(learner.network, inner_steps=steps, adapt_norm=False)
        losses.append(plain.meta_loss(episode).loss)
    assert_close(learner.meta_loss(episode).loss, share * sum(losses[:4]) + (1 - 4 * share) * losses[4])


def test_maml_plus_plus_has_its_own_norm_weights_at_each_step():
    learner, episode = (
        fewshot.MAMLPlusPlus(conv(3), inner_steps=3).double(),
        double(Patterns().episode("val", 0)),
    )
    before = [predict(episode.query_x) for predict in learner.adapt_steps(*episode[:2])]
    learner.norm_offsets[1].data[2] += 1
    after = [predict(episode.query_x) for predict in learner.adapt_steps(*episode[:2])]
    assert list(map(torch.equal, before, after)) == [True, True, True, False]


def test_a_transductive_prediction_does_depend_on_the_other_queries():
    x, y, queries, _ = Patterns().episode("val", 0)
    learner = fewshot.MAML(conv(3), normalisation="transductive")
    assert learner.transductive and not fewshot.MAML(fewshot.MLP(1, 1), normalisation="transductive").transductive
    assert not torch.allclose(learner.adapt(x, y)(queries)[:2], learner.adapt(x, y)(queries[:2]))


def test_eval_mode_changes_no_prediction():
    x, y, queries, _ = Patterns().episode("val", 0)
    learner = fewshot.MAML(conv(3))
    assert torch.equal(learner.train().adapt(x, y)(queries), learner.eval().adapt(x, y)(queries))


@pytest.mark.parametrize("method", [fewshot.MAML, fewshot.MetaSGD, fewshot.MAMLPlusPlus, fewshot.Reptile])
def test_adapted_chooses_what_the_inner_loop_changes(method):
    network, (x, y, queries, _) = fewshot.MLP(1, 1).double(), double(datamodules.Sinusoid().episode("val", 0))
    stock = copy.deepcopy(network)
    sgd = torch.optim.SGD([*stock.head.parameters(), stock.body[0].bias], 0.03125)
    for _ in range(2):
        stock.zero_grad()
        nn.functional.mse_loss(stock(x), y).backward()
        sgd.step()
    learner = method(network, inner_steps=2, inner_lr=0.03125, adapted=["head.*", "*0.bias"]).double()
    assert_close(learner.adapt(x, y)(queries), stock(queries))
    with pytest.raises(fewshot.InputError, match=r"'fc.\*'.*head.weight"):
        method(network, adapted=["fc.*"]).double().adapt(x, y)


def test_an_optimiser_with_state_plugs_into_the_loop_and_is_differentiated_through():
    class WithAdam(fewshot.MAML):
        def inner_optimiser(self):
            return fewshot.Adam(self.update)

    network, episode = fewshot.MLP(1, 1, [6], "tanh").double(), double(datamodules.Sinusoid().episode("val", 0))
    network.unused = nn.Parameter(torch.ones(2).double())
    learner, stock = WithAdam(network, inner_steps=3), copy.deepcopy(network)
    adam = torch.optim.Adam(stock.parameters(), 0.01, betas=(0.0, 0.999))
    for _ in range(3):
        adam.zero_grad()
        nn.functional.mse_loss(stock(episode.support_x), episode.support_y).backward()
        adam.step()
    assert_close(learner.adapt(*episode[:2])(episode.query_x), stock(episode.query_x))
    assert_matches_finite_differences(learner, episode)


def test_a_head_of_any_width_is_stock_sgd_on_a_layer_of_zeros():
    body, (x, y, queries, _) = (
        fewshot.MLP(40, hidden=[7]).double(),
        double(datamodules.Subspace(ways=9, shots=2).episode("val", 0)),
    )
    stock, head = copy.deepcopy(body), torch.zeros(9, 7, dtype=torch.float64, requires_grad=True)

    def logits(inputs):
        return nn.functional.normalize(stock(inputs) - stock(x).mean(0)) @ head.T

    sgd = torch.optim.SGD([{"params": stock.parameters()}, {"params": head, "lr": 4.0 * 9}], 0.1)
    learner = fewshot.MAML(body, any_ways=True, head_scale=4.0, inner_steps=3, inner_lr=0.1)
    for predict in learner.adapt_steps(x, y):
        assert_close(predict(queries), logits(queries))
        sgd.zero_grad()
        nn.functional.cross_entropy(logits(x), y).backward()
        sgd.step()


@pytest.mark.parametrize("method", [fewshot.MAML, fewshot.MetaSGD, fewshot.MAMLPlusPlus, fewshot.ANIL])
def test_it_has_the_gradient_of_finite_differences(method):
    assert_matches_finite_differences(
        method(conv(), any_ways=True, inner_steps=7).double(), double(Patterns().episode("val", 0))
    )


@pytest.mark.parametrize(
    "method", [fewshot.ANIL, fewshot.FOMAML, fewshot.Joint, fewshot.LSTMMetaLearner, fewshot.Reptile, fewshot.MetaSGD]
)
def test_with_only_that_head_adapting_every_method_takes_plain_steps_on_fixed_features(method):
    network, (x, y, queries, _) = conv(), Patterns(ways=7).episode("val", 0)
    learner = method(network, any_ways=True, inner_steps=3, adapted=["head.*"])
    embed = learner.conditioned(x)
    support, asked = (F.normalize(embed(part) - embed(x).mean(0)).detach() for part in (x, queries))
    head = torch.zeros(7, support.shape[1])
    for _ in range(3):
        head -= 10 * 7 * ((support @ head.T).softmax(1) - F.one_hot(y)).T @ support / len(y)
    assert_close(learner.adapt(x, y)(queries), asked @ head.T, rtol=1e-3, atol=1e-3)


def test_under_running_training_stores_the_mean_of_the_support_sets_statistics():
    learner, data = fewshot.MAML(conv(3), normalisation="running", lr=0.0), Patterns(tasks_per_step=2)
    with pytest.raises(fewshot.InputError, match="never been estimated"):
        trainer().test(learner, data)
    trainer(1).fit(learner, data)
    block = learner.network.blocks[0]
    maps = block.conv(torch.cat([data.episode("train", i).support_x for i in range(2)]))
    assert_close(block.norm.running_mean, 0.1 * maps.mean((0, 2, 3)))
