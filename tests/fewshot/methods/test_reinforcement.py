"""Meta-gradients against exact enumeration, and the policies that users get."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import datamodules
import fewshot
from datamodules import InputError, Spaces
from fewshot.rl import maml, policy_gradients
from fewshot.rl.actions import Gaussian
from fewshot.rl.rollouts import Rollouts, roll_out
from tests.helpers import trainer

RATE = 0.7
# Two states and two actions: the chance of the next state being 1, and the reward.
MOVES = torch.tensor([[0.2, 0.9], [0.6, 0.3]], dtype=torch.float64)
REWARDS = torch.tensor([[1.0, -0.5], [0.3, 2.0]], dtype=torch.float64)


class Tiny(datamodules.Environments):
    spaces, play = Spaces(2, 2), None

    def __init__(self, horizon):
        super().__init__(datamodules.Draws(0, "tiny", [0]))
        self.horizon = horizon


def expected_return(logits, horizon):
    """By dynamic programming, as a differentiable function."""
    value = torch.zeros(2, dtype=torch.float64)
    for _ in range(horizon):
        value = (logits.softmax(1) * (REWARDS + MOVES * value[1] + (1 - MOVES) * value[0])).sum(1)
    return value[0] / horizon


def every_rollout(tasks, policy, *_):
    """All trajectories, each weighted by its chance, in place of a sample."""
    steps = torch.tensor(list(itertools.product((0, 1), repeat=2 * tasks.horizon))).view(-1, tasks.horizon, 2)
    actions, after = steps.unbind(2)
    states, eye = torch.cat([0 * after[:, :1], after[:, :-1]], 1), torch.eye(2, dtype=torch.float64)
    log_probs = policy(maml.Timestep(eye[None], *[None] * 4))[0].detach().log_softmax(1)[states, actions]
    moves = torch.where(after == 1, MOVES[states, actions], 1 - MOVES[states, actions])
    weights = (len(steps) * (log_probs.exp() * moves).prod(1, keepdim=True)).expand_as(actions)
    last = (torch.arange(tasks.horizon) == tasks.horizon - 1).expand_as(actions)
    parts = eye[states], actions, log_probs, REWARDS[states, actions], weights, eye[after], last, last
    return Rollouts(*(part[None] for part in parts))


def meta_gradients(monkeypatch, horizon, method=fewshot.PolicyMAML, steps=1, **options):
    """The learner's, the exact one, and the exact one with the inner gradients held constant."""
    monkeypatch.setattr(maml, "roll_out", every_rollout)
    exact = {"discount": 1.0, "standardise": False, "inner_lr": RATE, "inner_steps": steps}
    learner = method(nn.Linear(2, 2, bias=False), **exact, **options).double()
    weight = learner.network.weight
    with torch.no_grad():
        experience = learner.collect(Tiny(horizon), 1)
    [ours] = torch.autograd.grad(-learner.meta_loss(experience).loss.sum(), weight)

    def truth(second_order):
        adapted, total = weight, 0
        for _ in range(steps):
            [slope] = torch.autograd.grad(expected_return(adapted.T, horizon), adapted, create_graph=True)
            adapted = adapted + RATE * (slope if second_order else slope.detach())
            total = total + expected_return(adapted.T, horizon) / steps
        return torch.autograd.grad(total, weight)[0], adapted.detach()

    return ours, truth(True)[0], truth(False)[0], truth(True)[1] - weight.detach()


@pytest.mark.parametrize(("estimator", "horizon", "steps"), [("dice", 3, 1), ("dice", 3, 2), ("lvc", 1, 2)])
def test_the_meta_gradient_is_the_exact_one(monkeypatch, estimator, horizon, steps):
    ours, exact, first_order, _ = meta_gradients(monkeypatch, horizon, steps=steps, estimator=estimator)
    assert_close(ours, exact)
    assert not torch.allclose(exact, first_order, rtol=0.01)


def test_the_usual_shortcut_is_further_from_it_than_lvc(monkeypatch):
    def error():
        torch.manual_seed(1)
        ours, exact, *_ = meta_gradients(monkeypatch, 3)
        return (ours - exact).norm() / exact.norm()

    lvc = error()
    monkeypatch.setattr(maml, "surrogate", lambda log_ratios, advantages, _: log_ratios * advantages)
    assert error() > max(0.01, lvc)


def test_first_order_methods_follow_their_definitions(monkeypatch):
    ours, _, first_order, _ = meta_gradients(monkeypatch, 3, fewshot.PolicyFOMAML, steps=2)
    assert_close(ours, first_order)
    ours, *_, displacement = meta_gradients(monkeypatch, 3, fewshot.PolicyReptile, steps=2)
    assert_close(ours, displacement)
    torch.manual_seed(2)
    ours = meta_gradients(monkeypatch, 3, fewshot.PolicyJoint)[0]
    torch.manual_seed(2)
    weight = nn.Linear(2, 2, bias=False).double().weight
    assert_close(ours, torch.autograd.grad(expected_return(weight.T, 3), weight)[0])


def test_advantages_and_gaussians_match_their_definitions():
    rewards, values = torch.randn(2, 7), torch.randn(2, 8)
    found = policy_gradients.advantages(rewards, values[:, :-1], values[:, 1:], torch.ones(2, 7), 0.9, 0.5)
    errors = rewards + 0.9 * values[:, 1:] - values[:, :-1]
    assert_close(found, torch.stack([errors[:, t:] @ 0.45 ** torch.arange(7.0 - t) for t in range(7)], 1))
    ours, outputs, actions = Gaussian(Spaces(1, 2, ((0, -np.inf), (4, np.inf)))), torch.randn(5, 4), torch.randn(5, 2)
    normal = torch.distributions.Normal(outputs[:, :2], outputs[:, 2:].exp())
    assert_close(
        (ours.log_prob(outputs, actions), ours.entropy(outputs)),
        (normal.log_prob(actions).sum(1), normal.entropy().sum(1)),
    )
    assert ours.for_environment(torch.tensor([[0.5, 9], [-3, -9]])).tolist() == [[3, 9], [0, -9]]


def test_a_policy_runs_alike_by_its_own_rule_and_under_vmap():
    class Plain(fewshot.Policy):
        pass

    learners = [fewshot.PolicyMAML(cls(2, 2, False), inner_steps=2).double() for cls in (fewshot.Policy, Plain)]
    learners[1].load_state_dict(learners[0].state_dict())
    tasks = datamodules.Navigation(horizon=5).environments("val", range(3)).to(*learners[0].placement)
    with torch.no_grad():
        experience = [learner.collect(tasks, 4) for learner in learners]
    own, mapped = (
        torch.autograd.grad(x.meta_loss(e).loss.sum(), [*x.parameters()])
        for x, e in zip(learners, experience, strict=True)
    )
    assert_close(own, mapped)


@pytest.mark.parametrize(
    ("network", "data"),
    [
        (fewshot.Recurrent, datamodules.CartPole(horizon=25, rollouts=3)),
        (fewshot.TabularRecurrent, datamodules.RandomMDP(horizon=3, rollouts=3)),
    ],
)
def test_rl2_learns_from_the_very_chances_that_it_played_whatever_shares_its_batch(network, data):
    learner = fewshot.RL2(network(*data.dimensions())).double()
    with torch.no_grad():
        trial, alone = (
            learner.collect(data.environments("val", rows).to(*learner.placement), 3) for rows in (range(4), [2])
        )
        again = trial.actions.log_prob(learner.network(trial.inputs, None)[0][..., :-1], trial.taken)
        assert_close(again[trial.share > 0], trial.log_probs[trial.share > 0])
        assert_close(learner.meta_loss(trial).loss[2], learner.meta_loss(alone).loss[0])


def test_rl2_learns_to_find_the_better_arm_and_goes_on_in_a_users_loop():
    learner = fewshot.RL2(fewshot.TabularRecurrent(1, 2), lr=0.02, gae_lambda=0.8)
    trainer(40).fit(learner, datamodules.Bandits(arms=2, rollouts=10, tasks_per_step=128, epochs=2, val_episodes=500))
    for good in (0, 1):
        policy, reward, pulls = learner.adapt(datamodules.Bandits(arms=2).task("val", 0), rollouts=0), 0, []
        for _ in range(10):
            pulls.append(policy([1.0], reward, ended=True, greedy=True))
            reward = float(pulls[-1] == good)
        assert pulls[2:] == [good] * 8


class Dial(gymnasium.Env):
    """One step, whose reward is how near the action is to a target."""

    observation_space = gymnasium.spaces.Dict({"lamp": gymnasium.spaces.Discrete(2)})
    action_space = gymnasium.spaces.Box(0, 10, (1, 1))

    def __init__(self, target):
        self.target = target

    def reset(self, *, seed=None, options=None):
        return {"lamp": 1}, {}

    def step(self, action):
        assert action in self.action_space
        return {"lamp": 0}, -abs(action.item() - self.target), True, False, {}


def test_adapting_to_a_users_environment_gives_a_policy_in_its_own_units():
    learner = fewshot.PolicyMAML(
        fewshot.Policy(2, 1, False, hidden=[], deviation=0.3), inner_steps=20, inner_lr=0.02, inner_decay=0.9
    )
    for target in (2, 8):
        policy = learner.adapt(Dial(target), rollouts=50, horizon=1)
        assert policy({"lamp": 1}) in Dial.action_space
        assert policy({"lamp": 1}, greedy=True).item() == pytest.approx(target, abs=1)
    for environment, message in (
        (gymnasium.make("CartPole-v1"), "does not suit"),
        (Dial(np.nan), "NaN or infinite, at step 1"),
    ):
        with pytest.raises(InputError, match=message):
            learner.adapt(environment, horizon=1)


def test_gymnasium_tells_termination_from_truncation_and_ignores_what_follows():
    def make(generator):
        return gymnasium.make("CartPole-v1", max_episode_steps=5 if generator.uniform() < 0.5 else 50)

    tasks = datamodules.FromGymnasium(make, horizon=50).environments("val", range(6))
    played = roll_out(tasks, lambda now: torch.tensor([99.0, 0]).expand(6, 2, 2), 2, tasks.draws.fork(0))
    lengths = played.weights.sum(2)
    assert (lengths == 5).any() and (lengths > 5).any() and (played.ended.sum(2) == 1).all()
    assert (played.terminated.any(2) == (lengths > 5)).all() and (played.rewards.sum(2) == lengths).all()
    assert (played.after[played.terminated][:, 2].abs() > 0.2).all()


def test_unlike_time_limits_and_a_shared_environment_are_refused():
    def unlike(generator):
        return gymnasium.make("CartPole-v1", max_episode_steps=int(generator.integers(5, 50)))

    shared = gymnasium.make("CartPole-v1")
    for make, message in ((unlike, "different time limits"), (lambda _: shared, "of its own")):
        tasks = datamodules.FromGymnasium(make).environments("val", range(3))
        with pytest.raises(InputError, match=message):
            next(tasks.play(2, tasks.draws))
