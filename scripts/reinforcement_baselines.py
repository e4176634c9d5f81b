"""Classical policies on the test tasks of `bandit-rl2` and `mdp-rl2`, with the same luck."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import datamodules
import fewshot
from fewshot.rl.rollouts import Moment, roll_out

TASKS = 10_000
Choose = Callable[["Experience", Tensor], Tensor]


class Experience:
    """Counts what each task has shown so far, and plays the action that `choose` scores highest."""

    def __init__(self, tasks: datamodules.Environments, choose: Choose) -> None:
        states, actions = tasks.spaces[:2]
        self.tasks, self.choose, self.step, self.rows = tasks, choose, 0, torch.arange(len(tasks))
        self.visits, self.rewards = torch.zeros(2, len(tasks), states, actions)
        self.moves = torch.zeros(len(tasks), states, actions, states)
        self.plan: list[Tensor] = []

    def __call__(self, now: Moment) -> Tensor:
        state = now.observation[:, 0].argmax(1)
        if now.action is not None:
            pair = self.rows, self.state, now.action[:, 0]
            self.visits[pair] += 1
            self.rewards[pair] += now.reward[:, 0]
            self.moves[(*pair, state)] += (~now.ended[:, 0]).float()
        scores, self.state = self.choose(self, state), state
        self.step += 1
        return 1000.0 * F.one_hot((scores + 1e-6 * torch.rand_like(scores)).argmax(1), scores.shape[1])[:, None]


@cache
def gittins_table(discount: float, pulls: int = 100) -> Tensor:
    """By (wins, losses): the sure reward at which playing on is no better than retiring."""
    depth, sure = pulls + 200, np.linspace(0, 1, 1001)
    table, value = np.zeros((pulls + 1, pulls + 1)), None
    for played in range(depth, -1, -1):
        wins = np.arange(played + 1)
        chance = ((wins + 1) / (played + 2))[:, None]
        later = (
            chance / (1 - discount)
            if value is None
            else chance + discount * (chance * value[1:] + (1 - chance) * value[:-1])
        )
        value = np.maximum(later, sure / (1 - discount))
        if played <= pulls:
            table[wins, played - wins] = (later > sure / (1 - discount)).mean(1)
    return torch.from_numpy(table).float()


def gittins(discount: float) -> Choose:
    return lambda x, _: gittins_table(discount)[x.rewards[:, 0].long(), (x.visits - x.rewards)[:, 0].long()]


def ucb(bonus: float) -> Choose:
    return lambda x, _: (x.rewards[:, 0] + 1) / (n := x.visits[:, 0] + 2) + bonus * (2 * np.log(x.step + 1) / n).sqrt()


def thompson(x: Experience, _: Tensor) -> Tensor:
    return torch.distributions.Beta(x.rewards + 1, x.visits - x.rewards + 1).sample()[:, 0]


def planning(model: Callable[[Experience], tuple[Tensor, Tensor]], every: int) -> Choose:
    """Value iteration to the episode's end, on the rewards and transitions that `model` gives every so many steps."""

    def choose(x: Experience, state: Tensor) -> Tensor:
        if x.step % every == 0:
            (means, moves), x.plan = model(x), []
            for _ in range(x.tasks.horizon - x.step % x.tasks.horizon):
                x.plan.append(means + (torch.einsum("tsan,tn->tsa", moves, x.plan[-1].amax(2)) if x.plan else 0))
        return x.plan.pop()[x.rows, state]

    return choose


def posterior_sample(x: Experience) -> tuple[Tensor, Tensor]:
    means = torch.normal((x.rewards + 1) / (x.visits + 1), (x.visits + 1).rsqrt())
    return means, torch.distributions.Dirichlet(x.moves + 1).sample()


def posterior_mean(x: Experience) -> tuple[Tensor, Tensor]:
    return (x.rewards + 1) / (x.visits + 1), F.normalize(x.moves + 1, 1, 3)


def chance(x: Experience, _: Tensor) -> Tensor:
    return torch.rand_like(x.visits[:, 0])


#: Where a policy has several settings, the best on validation tasks is tested.
BASELINES: dict[type, dict[str, list[Choose]]] = {
    datamodules.Bandits: {
        "Random": [chance],
        "Thompson sampling": [thompson],
        "UCB": [ucb(bonus) for bonus in (0.1, 0.2, 0.3)],
        "Gittins index": [gittins(discount) for discount in (0.9, 0.95, 0.98)],
    },
    datamodules.RandomMDP: {
        "Random": [chance],
        "Posterior sampling": [planning(posterior_sample, 10)],
        "Greedy on the posterior mean": [planning(posterior_mean, 5)],
        "Knowing the MDP": [planning(lambda x: (x.tasks.means.float(), x.tasks.transitions.float()), 10)],
    },
}


def returns(family: datamodules.TaskFamily, split: datamodules.Split, choose: Choose, count: int = TASKS) -> Tensor:
    tasks = family.environments(split, range(count))
    return roll_out(tasks, Experience(tasks, choose), 1, tasks.draws.fork("trial"), family.rollouts).returns


def main() -> None:
    torch.manual_seed(0)
    for make, policies in BASELINES.items():
        for name, settings in policies.items():
            best = max(settings, key=lambda x: returns(make(), "val", x).mean()) if settings[1:] else settings[0]
            print(
                "| {} | {} | {mean:.2f} ± {ci95:.2f} |".format(
                    make.__name__, name, **fewshot.interval(returns(make(), "test", best))
                )
            )


if __name__ == "__main__":
    main()
