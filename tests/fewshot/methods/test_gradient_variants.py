"""Proto-MAML, BOIL, Meta-Curvature and implicit MAML against derivations, in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import datamodules
import fewshot
from datamodules import Episode
from tests.helpers import SHAPE, Patterns, assert_matches_finite_differences, conv, double, flat, meta_gradient, trainer


def smooth(outputs=None):
    return fewshot.MLP(40, outputs, hidden=[6], activation="tanh").double()


@pytest.fixture
def episode():
    return double(datamodules.Subspace(ways=3, shots=2, queries=2).episode("val", 0))


def test_protomaml_starts_as_protonet_and_then_takes_plain_steps(episode):
    x, y, queries, _ = episode
    network = smooth()
    learner = fewshot.ProtoMAML(network, temperature=2.0, inner_steps=2, inner_lr=0.3)
    before, _, after = (predict(queries) for predict in learner.adapt_steps(x, y))
    assert_close(before.softmax(1), fewshot.ProtoNet(network, temperature=2.0).adapt(x, y)(queries).softmax(1))
    means = torch.stack([network(x)[y == k].mean(0) for k in range(3)])
    model = nn.Sequential(copy.deepcopy(network), nn.Linear(6, 3))
    model[1].weight.data, model[1].bias.data = means.detach(), -means.square().sum(1).detach() / 2
    optimiser = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(2):
        optimiser.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimiser.step()
    assert_close(after, model(queries))


@pytest.mark.parametrize(
    "make",
    [
        lambda: fewshot.ProtoMAML(smooth(), inner_steps=2, inner_lr=0.3),
        lambda: fewshot.BOIL(smooth(3), inner_steps=2, inner_lr=0.3),
        lambda: fewshot.MetaCurvature(smooth(3), inner_steps=2, inner_lr=0.3),
        lambda: fewshot.FEAT(smooth(), temperature=1.0),
        lambda: fewshot.RelationNetwork(smooth(), hidden=5),
    ],
)
def test_the_meta_gradient_matches_finite_differences(make, episode):
    learner = make().double()
    for weight in learner.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    assert_matches_finite_differences(learner, episode)


def test_feats_second_loss_attends_within_each_class(episode):
    learner = fewshot.FEAT(smooth(), temperature=2.0, balance=0.3).double()
    nn.init.normal_(learner.write.weight)
    x, y = learner.network(torch.cat(episode[::2])), torch.cat(episode[1::2])
    means = []
    for points in (x[y == k] for k in range(3)):
        attended = F.scaled_dot_product_attention(*learner.read(points)[None].chunk(3, dim=2))[0]
        means.append(F.layer_norm(points + learner.write(attended), [6]).mean(0))
    second = F.cross_entropy(-torch.cdist(x, torch.stack(means)).square() / 2, y)
    first = F.cross_entropy(learner.adapt(*episode[:2])(episode.query_x), episode.query_y)
    assert_close(learner.meta_loss(episode).loss, first + 0.3 * second)


def test_imamls_damped_solver_is_the_authors():
    network, episode = nn.Linear(1, 1).double(), double(datamodules.Sinusoid().episode("val", 0))
    learner = fewshot.ImplicitMAML(network, regulariser=1.5, inner_steps=3, solver_steps=2)
    found = flat(learner.adapt(*episode[:2]).weights.values())
    x, queries = (F.pad(part, (0, 1), value=1.0) for part in episode[::2])
    hessian, gradient = 2 * x.T @ x / len(x), 2 * queries.T @ (queries @ found - episode.query_y[:, 0]) / len(queries)
    assert_close(meta_gradient(learner, episode), torch.linalg.solve(2 * torch.eye(2) + hessian / 11.5, gradient))


def test_unicorn_starts_every_row_from_one_vector_which_gets_their_summed_gradient(episode):
    x, y, queries, labels = episode
    learner = fewshot.UnicornMAML(smooth(), inner_steps=3, inner_lr=0.3).double()
    nn.init.normal_(learner.row)
    model = nn.Sequential(copy.deepcopy(learner.network), head := nn.Linear(6, 3))
    head.weight.data, head.bias.data = learner.row.data[:-1].repeat(3, 1), learner.row.data[-1].repeat(3)
    optimiser = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(3):
        F.cross_entropy(model(x), y).backward()
        optimiser.step()
        optimiser.zero_grad()
    assert_close(learner.adapt(x, y)(queries), model(queries))
    F.cross_entropy(model(queries) / 0.5, labels).backward()
    expected = [head.weight.grad.sum(0), head.bias.grad.sum(), *(w.grad for w in model[0].parameters())]
    assert_close(meta_gradient(learner, episode), flat(expected))


def test_finetune_fits_a_fresh_linear_head_as_torchs_adam_would(episode):
    x, y, queries, _ = episode
    network, head = smooth(), nn.Linear(6, 3).double()
    optimiser = torch.optim.Adam([nn.init.zeros_(w) for w in head.parameters()], 0.01)
    for _ in range(20):
        optimiser.zero_grad()
        F.cross_entropy(head(network(x).detach()), y).backward()
        optimiser.step()
    found = fewshot.Finetune(network, classes=9, head_steps=20, head_lr=0.01).double().adapt(x, y)(queries)
    assert_close(found, head(network(queries)), rtol=1e-5, atol=1e-6)


class Unused(nn.Linear):
    def __init__(self):
        super().__init__(*SHAPE[1:])
        self.layers = conv(3)

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: fewshot.BOIL(conv(3, head_std=0.0), inner_steps=2),
        lambda: fewshot.FOMAML(conv(3, head_std=0.0), adapted=["blocks.*"]),
        lambda: fewshot.MAML(Unused(), adapted=["weight"]),
    ],
)
def test_an_inner_loop_that_can_change_nothing_is_refused(make):
    with pytest.raises(fewshot.InputError, match="change nothing"):
        trainer(1).fit(make(), Patterns())


def test_boil_steps_the_body_and_holds_the_head(episode):
    x, y, queries, _ = episode
    model = copy.deepcopy(network := smooth(3))
    F.cross_entropy(model(x), y).backward()
    torch.optim.SGD(model.body.parameters(), 0.3).step()
    assert_close(fewshot.BOIL(network, inner_lr=0.3).adapt(x, y)(queries), model(queries))
    with pytest.raises(fewshot.InputError, match="Name its weights"):
        fewshot.BOIL(nn.Sequential(nn.Linear(2, 2)))


def test_meta_curvature_is_the_kronecker_product_of_its_factors():
    learner = fewshot.MetaCurvature(conv(3, filters=2), inner_lr=0.5).double()
    for factor in learner.curvatures.parameters():
        nn.init.normal_(factor)
    weights = learner.adaptable_weights()
    gradients = {name: torch.randn_like(w) for name, w in weights.items()}
    stepped = learner.update(weights, gradients, 0)
    for name, curvature in zip(weights, learner.curvatures, strict=True):
        first, *rest = curvature.factors
        matrix = torch.kron(first, torch.kron(*rest)) if rest else first.diag()
        assert_close((weights[name] - stepped[name]).flatten(), 0.5 * matrix @ gradients[name].flatten())


def test_implicit_maml_gives_the_exact_gradient_of_a_quadratic():
    x, y, queries, targets = (torch.randn(8, n, dtype=torch.float64) for n in (4, 1, 4, 1))
    network = nn.Linear(4, 1, bias=False).double()
    learner = fewshot.ImplicitMAML(
        network, regulariser=1.5, inner_lr=0.1, inner_steps=200, solver_steps=8, damped=False
    )
    hessian, theta = 2 * x.T @ x / 8, network.weight.detach().T
    minimum = torch.linalg.solve(hessian + 1.5 * torch.eye(4), 2 * x.T @ y / 8 + 1.5 * theta)
    exact = torch.linalg.solve(torch.eye(4) + hessian / 1.5, 2 * queries.T @ (queries @ minimum - targets) / 8)
    assert_close(meta_gradient(learner, Episode(x, y, queries, targets)), exact.flatten())


@pytest.mark.parametrize("options", [{"adapted": ["head.*"]}, {"any_ways": True, "head_scale": 0.2}])
def test_at_the_minimum_the_implicit_gradient_is_the_one_through_all_the_steps(options, episode):
    """Also for weights that do not adapt, and for a head that has no prior."""
    network = smooth(None if "any_ways" in options else 3)
    learner = fewshot.ImplicitMAML(
        network, regulariser=8.0, inner_lr=0.05, inner_steps=120, solver_steps=20, damped=False, **options
    )
    assert_matches_finite_differences(learner, episode, directions=1, rtol=1e-4)


def test_round_up_and_square_root_equal_the_stock_layers():
    network = fewshot.Conv4((1, 28, 28), filters=3, round_up=True, square_root=True).double()
    x = torch.rand(4, 1, 28, 28, dtype=torch.float64)
    stock = [(b.conv, b.norm, nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)) for b in network.blocks]
    expected = (nn.Sequential(*sum(stock, ()))(x).flatten(1) + 0.05).sqrt()
    found = fewshot.MAML(network).conditioned(x).support_output
    assert found.shape == (4, network.features) == (4, 12)
    assert_close(found, expected)
    gradients = (flat(torch.autograd.grad(z.square().sum(), list(network.parameters()))) for z in (found, expected))
    assert_close(*gradients)
