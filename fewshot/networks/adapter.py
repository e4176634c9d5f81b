"""A network for inputs that are good features already."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.errors import require_at_least
from fewshot.recipes.recording import Recorded


class Adapter(Recorded, nn.Module):
    """x + MLP(x), at unit variance. It starts as the identity, so training begins from the features' own accuracy.

    Examples:
        >>> fewshot.Adapter(384)(torch.rand(2, 384)).shape
        torch.Size([2, 384])

    Args:
        input_shape: The size or shape of one input. The command line takes it from the data.
        outputs: The size of a linear head that starts at zero, or null to end at the features.
        hidden: The width of the MLP.
    """

    defined_by = ("hidden",)

    def __init__(
        self, input_shape: int | Sequence[int] | None = None, outputs: int | None = None, hidden: int = 64
    ) -> None:
        super().__init__()
        self.features = input_shape if isinstance(input_shape, int) else math.prod(input_shape or ())
        require_at_least(1, hidden=hidden, outputs=outputs)
        self.body = nn.Sequential(nn.Linear(self.features, hidden), nn.GELU(), nn.Linear(hidden, self.features))
        self.head = nn.Linear(self.features, outputs) if outputs else nn.Identity()
        for weight in (*self.body[-1].parameters(), *self.head.parameters()):
            nn.init.zeros_(weight)

    def forward(self, x: Tensor) -> Tensor:
        x = F.normalize(x.flatten(1)) * math.sqrt(self.features)
        return self.head(x + self.body(x))
