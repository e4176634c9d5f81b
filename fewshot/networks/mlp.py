"""A fully connected network."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from datamodules.errors import require_at_least, require_one_of
from fewshot.recipes.recording import Recorded

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU}


class MLP(Recorded, nn.Module):
    """Linear layers with an activation after each hidden one.

    Examples:
        >>> fewshot.MLP(3, outputs=5)(torch.rand(2, 3)).shape
        torch.Size([2, 5])

    Args:
        input_shape: The size or shape of one input. The command line takes it from the data.
        outputs: The size of the linear head, or null to end at the last hidden layer.
        hidden: The widths of the hidden layers.
        activation: The function between layers.
        init: PyTorch's default; He-normal weights; or weights of deviation 0.01. The last two zero the biases.
    """

    defined_by = ("activation", "hidden")

    def __init__(
        self,
        input_shape: int | Sequence[int] | None = None,
        outputs: int | None = None,
        hidden: Sequence[int] = (40, 40),
        activation: Literal["relu", "tanh", "gelu"] = "relu",
        init: Literal["torch", "he", "small"] = "torch",
    ) -> None:
        super().__init__()
        require_one_of(tuple(_ACTIVATIONS), activation=activation)
        require_one_of(("torch", "he", "small"), init=init)
        widths = [input_shape if isinstance(input_shape, int) else math.prod(input_shape or ()), *hidden]
        require_at_least(1, hidden=min(widths), outputs=outputs)
        self.features = widths[-1]
        self.body = nn.Sequential()
        for before, after in pairwise(widths):
            self.body.extend([nn.Linear(before, after), _ACTIVATIONS[activation]()])
        self.head = nn.Linear(self.features, outputs) if outputs else nn.Identity()
        for layer in self.modules():
            if isinstance(layer, nn.Linear) and init != "torch":
                if init == "he":
                    nn.init.kaiming_normal_(layer.weight)
                else:
                    nn.init.trunc_normal_(layer.weight, std=0.01, a=-0.02, b=0.02)
                nn.init.zeros_(layer.bias)

    def idle_options(self) -> dict[str, str]:
        """The options that do nothing under the others, each with the reason."""
        return {} if self.body else {"activation": "this network has no hidden layer"}

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x.flatten(1)))
