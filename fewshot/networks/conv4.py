"""The four-block convolutional network of Vinyals et al. (2016)."""

from collections.abc import Sequence
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from datamodules import InputError
from datamodules.errors import require_at_least, require_at_most, require_one_of
from fewshot.networks.block import ConvBlock
from fewshot.recipes.recording import Recorded

# Without it, the root's derivative would be infinite wherever a ReLU is off.
_ROOT_OFFSET = 0.05


class Conv4(Recorded, nn.Module):
    """Four blocks of convolution, batch norm and ReLU, each halving the image.

    Examples:
        >>> fewshot.Conv4((3, 32, 32), filters=32)(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 128])

    Args:
        input_shape: Channels, height and width. The command line takes them from the data.
        outputs: The size of the linear head, or null to end at the features.
        filters: Channels in each block.
        strided: Halve by a stride of 2, which is far cheaper, rather than by max-pooling.
        average: Average the last map over space, rather than flatten it.
        init: PyTorch's default, or Xavier-uniform, for the convolutions and the head.
        head_std: Draw the head's weights from a normal of this deviation instead. 0 starts MAML quickly.
        window: Average the last map over every square of this side, so that features depend less on position.
        norm_epsilon: What batch norm adds to the variance. TensorFlow's is 0.001.
        dropout: The share of each block's outputs that training drops.
        round_up: Pool an odd map's last row and column too. A 28-pixel image then ends as 2×2, rather than 1×1.
        square_root: Take the features' square roots, so that a few large ones do not decide every distance.
    """

    #: The options under which the same weights mean something else, which their shapes may not show.
    defined_by = ("strided", "filters")

    def __init__(
        self,
        input_shape: Sequence[int] | None = None,
        outputs: int | None = None,
        filters: int = 64,
        strided: bool = False,
        average: bool = False,
        init: Literal["torch", "xavier"] = "torch",
        head_std: float | None = None,
        window: int = 1,
        norm_epsilon: float = 1e-5,
        dropout: float = 0.0,
        round_up: bool = False,
        square_root: bool = False,
    ) -> None:
        super().__init__()
        require_at_least(1, filters=filters, outputs=outputs, window=window)
        require_at_least(0, head_std=head_std, dropout=dropout)
        require_at_most(1, dropout=dropout)
        require_at_least(1e-12, norm_epsilon=norm_epsilon)
        require_one_of(("torch", "xavier"), init=init)
        channels, *sides = image_shape(input_shape, smallest=1 if strided or round_up else 16)
        height, width = (-(-side // 16) if strided or round_up else side // 16 for side in sides)
        if window > min(height, width):
            raise InputError(f"window is {window}, but the last map is only {height}×{width}.")
        self.average, self.window, self.channels, self.dropout = average, window, filters, dropout
        self.strided, self.square_root = strided, square_root
        self.features = filters if average else filters * (height - window + 1) * (width - window + 1)
        self.blocks = nn.ModuleList(
            ConvBlock(
                inputs, filters, stride=2 if strided else 1, pool=not strided, epsilon=norm_epsilon, round_up=round_up
            )
            for inputs in (channels, filters, filters, filters)
        )
        self.head = nn.Linear(self.features, outputs) if outputs else nn.Identity()
        for layer in self.modules():
            if init == "xavier" and isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
        if isinstance(self.head, nn.Linear):
            nn.init.zeros_(self.head.bias)
            if head_std is not None:
                nn.init.normal_(self.head.weight, std=head_std)

    def idle_options(self) -> dict[str, str]:
        """The options that do nothing under the others, each with the reason."""
        idle = {"round_up": "a strided network does not pool"} if self.strided else {}
        return idle | ({} if isinstance(self.head, nn.Linear) else {"head_std": "this network has no head"})

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x).relu()
            if self.dropout:
                x = F.dropout(x, self.dropout, self.training)
        if self.window > 1:
            x = F.avg_pool2d(x, self.window, stride=1)
        x = x.mean((2, 3)) if self.average else x.flatten(1)
        return self.head((x + _ROOT_OFFSET).sqrt() if self.square_root else x)


def image_shape(input_shape: Sequence[int] | None, smallest: int) -> Sequence[int]:
    """`input_shape`, if it is that of an image with sides of at least `smallest`."""
    if input_shape is None or len(input_shape) != 3 or min(input_shape[1:]) < smallest:
        raise InputError(
            f"This network needs input_shape = (channels, height, width), with sides of at least {smallest}, "
            f"but got {input_shape}. For vectors, use fewshot.MLP."
        )
    return input_shape
