"""A network with sine activations, for neural fields."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from datamodules.errors import require_at_least
from fewshot.recipes.recording import Recorded


class SIREN(Recorded, nn.Module):
    """Linear layers, each followed by sin(ω·z), which can hold the fine detail of an image or a sound.

    Sitzmann, Martel, Bergman, Lindell and Wetzstein, "Implicit Neural Representations with Periodic Activation
    Functions", 2020.

    Examples:
        >>> fewshot.SIREN(2, outputs=3)(torch.rand(100, 2)).shape
        torch.Size([100, 3])

    Args:
        input_shape: The size or shape of one input. The command line takes it from the data.
        outputs: The size of the linear head, or null to end at the last hidden layer.
        hidden: The widths of the hidden layers.
        omega: ω. It is the highest frequency that the first layer starts with, for inputs in [−1, 1].
    """

    defined_by = ("hidden", "omega")

    def __init__(
        self,
        input_shape: int | Sequence[int] | None = None,
        outputs: int | None = None,
        hidden: Sequence[int] = (64, 64, 64),
        omega: float = 30.0,
    ) -> None:
        super().__init__()
        widths = [input_shape if isinstance(input_shape, int) else math.prod(input_shape or ()), *hidden]
        require_at_least(1, hidden=min(widths), outputs=outputs)
        require_at_least(1e-3, omega=omega)
        self.features, self.omega = widths[-1], omega
        self.body = nn.ModuleList(nn.Linear(before, after) for before, after in pairwise(widths))
        self.head = nn.Linear(self.features, outputs) if outputs else nn.Identity()
        # Past the first layer, these bounds keep the input of each sine near a standard normal.
        for depth, layer in enumerate((*self.body, self.head)):
            if isinstance(layer, nn.Linear):
                bound = math.sqrt(6 / layer.in_features) / omega if depth else 1 / layer.in_features
                nn.init.uniform_(layer.weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        for layer in self.body:
            x = (self.omega * layer(x)).sin()
        return self.head(x)
