"""Policies with a memory, for RL².

Each takes (N, steps, inputs) and a state, which is `None` at first. An input is the observation, the last action, and
then the last reward, whether that ended an episode, and the share of the episodes that are over. Each gives the
policy's outputs followed by a value, and the next state.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.errors import InputError, require_at_least
from fewshot.recipes.recording import Recorded
from fewshot.rl.frames import FrameEncoder
from fewshot.rl.policy import sizes

EXTRA_INPUTS = 3
# A good policy is nearly certain, and logits would take long to grow that far.
_SHARPNESS = 5


class Recurrent(Recorded, nn.Module):
    """A GRU, as in Duan et al. (2016).

    Examples:
        >>> learner = fewshot.RL2(fewshot.Recurrent(*datamodules.Navigation().dimensions()))

    Args:
        input_shape: The size of an observation. The command line takes this and the next two from the data.
        outputs: The number of actions, or the size of one.
        discrete: Whether an action is a choice.
        hidden: The GRU's units.
    """

    defined_by = ("hidden", "discrete")

    def __init__(
        self,
        input_shape: int | Sequence[int] | None = None,
        outputs: int | None = None,
        discrete: bool | None = None,
        hidden: int = 64,
    ) -> None:
        super().__init__()
        observations, outputs = sizes(input_shape, outputs, discrete)
        require_at_least(1, hidden=hidden)
        self.observations, self.frames = observations, FrameEncoder(input_shape or observations)
        self.embedding = nn.Sequential(nn.Linear(self.frames.features + outputs + EXTRA_INPUTS, hidden), nn.ReLU())
        self.memory = nn.GRU(hidden, hidden, batch_first=True)
        self.output = nn.Linear(hidden, outputs * (1 if discrete else 2) + 1)

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        x = torch.cat([self.frames(x[..., : self.observations]), x[..., self.observations :]], 2)
        remembered, last = self.memory(self.embedding(x), None if state is None else state[None])
        return self.output(remembered), last[0]


class TabularRecurrent(Recorded, nn.Module):
    """A small GRU state for each pair of a one-hot observation and an action, all under the same weights.

    A step updates only the pair that it took. As no state or action is special, it need not learn each one apart.

    Examples:
        >>> learner = fewshot.RL2(fewshot.TabularRecurrent(*datamodules.Bandits().dimensions()))

    Args:
        input_shape: The number of states. The command line takes this and the next two from the data.
        outputs: The number of actions.
        discrete: It must be true.
        hidden: The units of each pair.
    """

    defined_by = ("hidden",)

    def __init__(
        self,
        input_shape: int | Sequence[int] | None = None,
        outputs: int | None = None,
        discrete: bool | None = True,
        hidden: int = 12,
    ) -> None:
        super().__init__()
        self.states, self.actions = sizes(input_shape, outputs, discrete)
        require_at_least(1, hidden=hidden)
        if not discrete:
            raise InputError("TabularRecurrent needs discrete actions. Use fewshot.Recurrent.")
        self.cell, self.blank = nn.GRUCell(1, hidden), nn.Parameter(torch.zeros(hidden))
        with torch.no_grad():  # Some units start out remembering one visit, and some fifty.
            self.cell.bias_hh[hidden : 2 * hidden] = torch.linspace(0, math.log(50), hidden)
        width = 2 * hidden
        self.own, self.context = nn.Linear(hidden, width), nn.Linear(hidden + 1, width)
        self.logit = nn.Linear(width, 1, bias=False)
        self.value = nn.Sequential(nn.Linear(2 * hidden + 1, 2 * width), nn.ReLU(), nn.Linear(2 * width, 1))

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        seen, taken, reward, _, time = x.split([self.states, self.actions, 1, 1, 1], 2)
        if state is None:
            if not ((seen.sum(2) == 1) & (seen.amax(2) == 1) | (seen == 0).all(2)).all():
                raise InputError("TabularRecurrent needs one-hot observations. Use fewshot.Recurrent.")
            blank = self.blank.expand(len(x), self.states, self.actions, -1)
            state = blank, seen[:, 0].argmax(1), blank[:, 0, 0]
        (memory, before, overall), batch = state, torch.arange(len(x), device=x.device)
        row, rows, summaries = memory[batch, before], [], []
        for here, chosen, earned in zip(seen.argmax(2).T, taken.unbind(1), reward.unbind(1), strict=True):
            updated = self.cell(earned, (chosen[:, None] @ row)[:, 0])
            changed = torch.lerp(row, updated[:, None], chosen[..., None])
            overall = overall + (changed.amax(1) - row.amax(1)) / self.states
            memory = memory.index_put((batch, before), changed) if self.states > 1 else changed[:, None]
            row, before = memory[batch, here] if self.states > 1 else changed, here
            rows.append(row)
            summaries.append(overall)
        pairs = torch.stack(rows, 1)
        context = torch.cat([pairs.amax(2), time], 2)
        logits = self.logit((self.own(pairs) + self.context(context)[:, :, None]).relu())[..., 0] * _SHARPNESS
        value = self.value(torch.cat([context, torch.stack(summaries, 1)], 2))
        return torch.cat([logits, value], 2), (memory, before, overall)
