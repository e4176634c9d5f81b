"""Reptile, joint training, and the expansions that relate the first-order methods to MAML."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import datamodules
import fewshot
from datamodules import Episode
from tests.helpers import double, flat, meta_gradient, trainer


@pytest.fixture
def network():
    return fewshot.MLP(1, 1, hidden=[4], activation="tanh").double()


def loss(theta, x, y):
    w1, b1, w2, b2 = theta.split([4, 4, 4, 1])
    return (((x * w1 + b1).tanh() @ w2 + b2 - y[:, 0]) ** 2).mean()


def mini_batches(count):
    x, y, _, _ = double(datamodules.Sinusoid(shots=5 * count).episode("train", 0))
    return list(zip(x.split(5), y.split(5), strict=True))


def direction(method, network, batches, rate):
    """The method's meta-gradient when its inner loop meets `batches` in this order."""
    reptile = method is fewshot.Reptile
    learner = method(network, inner_steps=len(batches) - (not reptile), inner_lr=rate)
    learner.batch = lambda x, y, step: batches[step]
    return meta_gradient(learner, Episode(*batches[0], *batches[-1])) / (rate if reptile else 1)


def assert_second_order_in_the_rate(residual):
    assert residual(1e-3).norm() / residual(5e-4).norm() == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("method", [fewshot.MAML, fewshot.FOMAML, fewshot.Reptile])
def test_the_expansion_for_two_mini_batches(network, method):
    batches, theta = mini_batches(2), flat(network.parameters())
    (g1, g2), (h1, h2) = ([f(loss)(theta, *b) for b in batches] for f in (torch.func.grad, torch.func.hessian))
    lead, correction = {
        fewshot.MAML: (g2, h2 @ g1 + h1 @ g2),
        fewshot.FOMAML: (g2, h2 @ g1),
        fewshot.Reptile: (g1 + g2, h2 @ g1),
    }[method]
    assert_second_order_in_the_rate(lambda a: direction(method, network, batches, a) - (lead - a * correction))


@pytest.mark.parametrize(
    ("method", "of_g", "of_i"), [(fewshot.MAML, 1, 4), (fewshot.FOMAML, 1, 2), (fewshot.Reptile, 3, 3)]
)
def test_the_expansion_for_three_mini_batches_over_all_orders(network, method, of_g, of_i):
    batches, theta, gradient = mini_batches(3), flat(network.parameters()), torch.func.grad(loss)
    mean = sum(gradient(theta, *batch) for batch in batches) / 3
    pairs = list(itertools.combinations(batches, 2))
    alignment = torch.func.grad(lambda t: sum(gradient(t, *a) @ gradient(t, *b) for a, b in pairs) / 6)(theta)

    def residual(rate):
        measured = sum(direction(method, network, order, rate) for order in itertools.permutations(batches)) / 6
        return measured - (of_g * mean - of_i * rate * alignment)

    assert_second_order_in_the_rate(residual)


def test_one_inner_step_is_sgd_on_the_mean_task_loss(network):
    data, theta = datamodules.Sinusoid(tasks_per_step=3), flat(network.parameters())
    learner = fewshot.Reptile(network, inner_steps=1, inner_lr=0.02, lr=0.5)
    trainer(2, precision="64-true", limit_val_batches=0).fit(learner, data)
    for step, outer in enumerate([0.5, 0.25]):  # The outer step falls linearly.
        tasks = [double(data.episode("train", 3 * step + i))[:2] for i in range(3)]
        theta = theta - outer * 0.02 * sum(torch.func.grad(loss)(theta, *task) for task in tasks) / 3
    assert_close(flat(network.parameters()), theta)


def test_on_underdetermined_regressions_it_ends_nearest_to_all_solution_sets():
    inputs = torch.linalg.qr(torch.randn(6, 4, 2, dtype=torch.float64)).Q.mT
    targets = torch.randn(6, 2, 1, dtype=torch.float64)

    class Fixed(datamodules.Tasks):
        fingerprint = ""

        def draw(self, draws, size):
            x, y = inputs[draws.indices % 6], targets[draws.indices % 6]
            return Episode(x, y, x, y)

    data = datamodules.Sinusoid(tasks_per_step=6)
    data.load = lambda split: Fixed()
    learner = fewshot.Reptile(nn.Linear(4, 1, bias=False), inner_steps=20, inner_lr=0.8, schedule="constant")
    trainer(120, precision="64-true", limit_val_batches=0).fit(learner, data)
    inverses = torch.linalg.pinv(inputs)
    assert_close(learner.network.weight.T, torch.linalg.solve((inverses @ inputs).sum(0), (inverses @ targets).sum(0)))


def test_serial_reptile_with_adam_is_torchs_adam_carried_from_task_to_task(network):
    data, reference = datamodules.Sinusoid(tasks_per_step=1), copy.deepcopy(network)
    learner = fewshot.Reptile(network, inner_optimizer="adam", inner_steps=3, schedule="constant")
    trainer(4, precision="64-true").fit(learner, data)
    adam = torch.optim.Adam(reference.parameters(), 0.01, betas=(0.0, 0.999))
    for task, _ in np.ndindex(4, 3):
        x, y, _, _ = double(data.episode("train", task))
        adam.zero_grad()
        nn.functional.mse_loss(reference(x), y).backward()
        adam.step()
    assert_close(flat(network.parameters()), flat(reference.parameters()))
    assert_close(learner.state_dict()["adam_moment_0"], next(iter(adam.state.values()))["exp_avg_sq"])


def test_adam_is_finite_at_a_zero_gradient(network):
    x = torch.ones(3, 1, dtype=torch.float64)
    y = network(x).detach()
    assert not meta_gradient(fewshot.Reptile(network, inner_optimizer="adam"), Episode(x, y, x, y)).any()


def test_gradient_weights_give_any_combination_and_the_shared_tail(network):
    episode = double(datamodules.Sinusoid(shots=12).episode("train", 0))
    inner = {"inner_lr": 0.01, "inner_batch": 4}
    theta, gradients = flat(network.parameters()), []
    for step in range(3):
        batch = fewshot.Reptile(network, **inner).batch(*episode[:2], step)
        gradients.append(torch.func.grad(loss)(theta, *batch))
        theta = theta - 0.01 * gradients[-1]
    weighted = fewshot.Reptile(network, inner_steps=3, gradient_weights=[2, 0, -0.5], **inner)
    assert_close(meta_gradient(weighted, episode), 0.01 * (2 * gradients[0] - 0.5 * gradients[2]))
    assert_close(meta_gradient(fewshot.FOMAML(network, tail="shared", inner_steps=2, **inner), episode), gradients[2])


def test_cycling_batches_use_each_example_once_a_pass(network):
    x = torch.arange(12)
    for sampling, expected in (("cycle", True), ("replace", False)):
        learner = fewshot.Reptile(network, inner_batch=4, sampling=sampling)
        passes = torch.cat([learner.batch(x, x, step)[0] for step in range(6)]).view(2, 12)
        assert (passes.sort().values == x).all() == expected and not torch.equal(*passes)


def test_alignment_is_the_cosine_between_mini_batch_gradients(network):
    episode = double(datamodules.Sinusoid().episode("train", 0))
    learner = fewshot.Reptile(network, inner_steps=2, inner_batch=5, log_alignment=True)
    batches = [learner.batch(*episode[:2], step) for step in range(2)]
    a, b = (torch.func.grad(loss)(flat(network.parameters()), *batch) for batch in batches)
    assert_close(learner.meta_loss(episode).metrics["alignment"], a @ b / a.norm() / b.norm())


def test_joint_training_is_the_plain_gradient_on_all_of_a_tasks_points(network):
    x, y, queries, targets = episode = double(datamodules.Sinusoid().episode("train", 0))
    expected = torch.func.grad(loss)(flat(network.parameters()), torch.cat([x, queries]), torch.cat([y, targets]))
    assert_close(meta_gradient(fewshot.Joint(network), episode), expected)
