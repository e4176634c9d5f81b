"""The convolutions in front of a policy whose observations are images."""

import math
from collections.abc import Mapping, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

_FILTERS, _SMALL_SIDE, _LARGE_SIDE = 16, 6, 48


class FrameEncoder(nn.Module):
    """Strided convolutions and ReLUs, down to a map of at most 6 × 6. Any other observation passes as it is.

    Attributes:
        features: The size of its output.
    """

    def __init__(self, shape: int | Sequence[int]) -> None:
        super().__init__()
        self.shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.convolutions, shape = nn.ModuleList(), self.shape
        while len(shape) == 3 and max(shape[1:]) > _SMALL_SIDE:
            stride = 4 if max(shape[1:]) >= _LARGE_SIDE else 2
            self.convolutions.append(layer := nn.Conv2d(shape[0], _FILTERS, stride + 1, stride, stride // 2))
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            shape = (_FILTERS, *(math.ceil(side / stride) for side in shape[1:]))
        self.features = math.prod(shape)

    def forward(self, x: Tensor, weights: Mapping[str, Tensor] | None = None) -> Tensor:
        """From flattened observations, (tasks, rows, pixels). `weights` have a leading dimension of tasks."""
        if not self.convolutions:
            return x
        tasks, rows = x.shape[:2] if weights else (1, x.shape[:2].numel())
        maps = x.reshape(tasks, rows, -1).transpose(0, 1).reshape(rows, -1, *self.shape[1:])
        for i, layer in enumerate(self.convolutions):
            own = [weights[f"convolutions.{i}.{name}"] if weights else w[None] for name, w in layer.named_parameters()]
            weight, bias = (w.expand(tasks, *w.shape[1:]).flatten(0, 1) for w in own)
            maps = F.conv2d(maps, weight, bias, layer.stride, layer.padding, groups=tasks).relu()  # type: ignore[call-overload]
        return maps.reshape(rows, tasks, -1).transpose(0, 1).reshape(*x.shape[:2], -1)
