"""ResNet-12 (Oreshkin, Rodriguez and Lacoste, 2018)."""

from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.errors import require_at_least
from fewshot.networks.block import ConvBlock
from fewshot.networks.conv4 import image_shape
from fewshot.recipes.recording import Recorded


class _Residual(nn.Module):
    def __init__(self, inputs: int, filters: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            ConvBlock(inputs, filters),
            nn.LeakyReLU(0.1),
            ConvBlock(filters, filters),
            nn.LeakyReLU(0.1),
            ConvBlock(filters, filters),
        )
        self.shortcut = nn.Sequential(nn.Conv2d(inputs, filters, 1, bias=False), nn.BatchNorm2d(filters))

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(F.max_pool2d(self.path(x) + self.shortcut(x), 2), 0.1)


class ResNet12(Recorded, nn.Module):
    """Four residual blocks of three convolutions, each block pooled, then an average over space.

    Examples:
        >>> fewshot.ResNet12((3, 32, 32), outputs=5)(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 5])

    Args:
        input_shape: Channels, height and width. The command line takes them from the data.
        outputs: The size of the linear head, or null to end at the features.
        filters: Channels in each block. MetaOptNet's wider form is [64, 160, 320, 640].
    """

    defined_by = ("filters",)

    def __init__(
        self,
        input_shape: Sequence[int] | None = None,
        outputs: int | None = None,
        filters: Sequence[int] = (64, 128, 256, 512),
    ) -> None:
        super().__init__()
        require_at_least(1, filters=min(filters, default=0), outputs=outputs)
        channels = image_shape(input_shape, smallest=2 ** len(filters))[0]
        self.features = filters[-1]
        self.blocks = nn.Sequential(*(_Residual(*pair) for pair in pairwise([channels, *filters])))
        self.head = nn.Linear(self.features, outputs) if outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(x).mean((2, 3)))
