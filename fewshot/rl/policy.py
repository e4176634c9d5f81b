"""A policy with no memory."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from datamodules.errors import InputError, require_at_least
from fewshot.recipes.recording import Recorded
from fewshot.rl.frames import FrameEncoder


def sizes(input_shape: int | Sequence[int] | None, outputs: int | None, discrete: bool | None) -> tuple[int, int]:
    """The size of an observation, and the number of actions or the size of one."""
    if input_shape is None or outputs is None or discrete is None:
        raise InputError(
            "A policy needs input_shape, outputs and discrete, which a reinforcement-learning source gives."
        )
    observations = input_shape if isinstance(input_shape, int) else math.prod(input_shape)
    require_at_least(1, input_shape=observations, outputs=outputs)
    return observations, outputs


class Policy(Recorded, nn.Module):
    """A ReLU network. It gives logits or else means, followed by log deviations that are the same in every state.

    Examples:
        >>> learner = fewshot.PolicyMAML(fewshot.Policy(*datamodules.Navigation().dimensions()))

    Args:
        input_shape: The size of an observation, or an image's (channels, height, width), which adds convolutions.
            The command line takes this and the next two from the data.
        outputs: The number of actions, or the size of one.
        discrete: Whether an action is a choice.
        hidden: The widths of the hidden layers.
        deviation: That of a continuous action at first, where its bounds are ±1.
        least_deviation: Its floor. Policy gradients grow without bound as the deviation shrinks.
    """

    defined_by = ("hidden", "discrete")

    def __init__(
        self,
        input_shape: int | Sequence[int] | None = None,
        outputs: int | None = None,
        discrete: bool | None = None,
        hidden: Sequence[int] = (32, 32),
        deviation: float = 1.0,
        least_deviation: float = 0.1,
    ) -> None:
        super().__init__()
        observations, outputs = sizes(input_shape, outputs, discrete)
        self.frames = FrameEncoder(input_shape or observations)
        require_at_least(1, hidden=min(hidden, default=1))
        require_at_least(0, least_deviation=least_deviation)
        require_at_least(least_deviation + 1e-6, deviation=deviation)
        self.least_deviation = least_deviation
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise([self.frames.features, *hidden, outputs]))
        self.log_deviation = nn.Parameter(
            torch.full((0 if discrete else outputs,), math.log(deviation - least_deviation))
        )
        nn.init.zeros_(self.get_parameter(f"layers.{len(hidden)}.bias"))

    def idle_options(self) -> dict[str, str]:
        """The options that do nothing under the others, each with the reason."""
        return (
            {}
            if len(self.log_deviation)
            else dict.fromkeys(("deviation", "least_deviation"), "the actions are discrete")
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.per_task({})(x[None])[0]

    def per_task(self, weights: dict[str, Tensor]) -> Callable[[Tensor], Tensor]:
        """`forward`, for inputs and some weights that have a leading dimension of tasks."""
        named = {name: weight[None] for name, weight in self.named_parameters()} | weights
        layers = [(named[f"layers.{i}.weight"].mT, named[f"layers.{i}.bias"][:, None]) for i in range(len(self.layers))]
        spread = (named["log_deviation"][:, None].exp() + self.least_deviation).log()

        filters = {name.removeprefix("frames."): w for name, w in named.items() if name.startswith("frames.")}

        def policy(x: Tensor) -> Tensor:
            x = self.frames.forward(x, filters)
            for i, (weight, bias) in enumerate(layers):
                x = torch.baddbmm(bias, x.relu_() if i else x, weight.expand(len(x), -1, -1))
            return torch.cat([x, spread.expand(*x.shape[:2], -1)], 2)

        return policy
