"""Reinforcement-learning tasks follow their published definitions, and are pure functions of their numbers."""

import pytest
import scipy.stats
import torch
from torch.testing import assert_close

from datamodules import Bandits, CartPole, Navigation, RandomMDP
from fewshot.rl.actions import actions_of
from fewshot.rl.rollouts import roll_out


def at_random(tasks, rollouts=1, episodes=1):
    outputs = torch.zeros(len(tasks), rollouts, actions_of(tasks.spaces).outputs)
    return roll_out(tasks, lambda _: outputs, rollouts, tasks.draws.fork("test"), episodes)


@pytest.mark.parametrize("family", [Navigation, Bandits, RandomMDP, CartPole])
def test_a_task_and_its_luck_follow_from_seed_split_and_index(family):
    def returns(split, indices, **seeds):
        return at_random(family(**seeds).environments(split, indices), 3, 4).rewards.sum(2)

    together = returns("train", range(6), seed=1)
    assert_close(returns("train", [4, 2], seed=1), together[[4, 2]])
    assert not any(
        together.equal(x) for x in (returns("train", range(6), seed=2), returns("val", range(6), eval_seed=1))
    )
    assert returns("test", [0, 1], seed=1).equal(returns("test", [0, 1], seed=2))


@pytest.mark.parametrize(("family", "published"), [(Bandits, 49.9), (RandomMDP, 100.1)])
def test_a_random_policy_earns_what_the_paper_says(family, published):
    data = family()
    assert at_random(data.environments("test", range(3000)), 1, data.rollouts).returns.mean() == pytest.approx(
        published, abs=1
    )


def test_an_mdp_moves_and_pays_by_its_tables():
    task = RandomMDP(states=3, actions=2, horizon=1).task("val", 0)
    played = at_random(task, 20_000)
    for action in (0, 1):
        chosen = played.actions == action
        assert played.after[chosen].mean(0) == pytest.approx(task.transitions[0, 0, action], abs=0.02)
        assert (played.rewards[chosen].mean().item(), played.rewards[chosen].std().item()) == pytest.approx(
            (task.means[0, 0, action].item(), 1), abs=0.04
        )
    shares = RandomMDP().environments("val", range(20)).transitions[..., 0].flatten()
    assert scipy.stats.kstest(shares, scipy.stats.beta(1, 9).cdf).pvalue > 0.01


def test_a_point_that_heads_for_its_goal_pays_the_distances_on_the_way_and_stops():
    tasks = Navigation().environments("val", range(50))
    goals = tasks.goals.float()[:, None]

    def straight(now):
        return torch.cat([10 * (goals - now.observation), torch.full_like(goals, -30)], 2)

    played = roll_out(tasks, straight, 1, tasks.draws.fork(0))
    left = torch.stack([(goals.abs() - 0.1 * step).clamp(min=0).norm(dim=2) for step in range(1, 6)], 2)
    assert_close(played.returns, -left.sum(2)[:, 0], atol=1e-5, rtol=0)
    assert played.weights.sum(2).max() <= 5 and goals.abs().max() <= 0.5
