"""Image augmentation for whole meta-batches, driven by the episodes' own random numbers."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.sampling.randomness import Draws


@dataclass(frozen=True)
class Augment:
    """A random crop, flip, shift and turn in one resampling, then colour jitter.

    Attributes:
        crop: The smallest side of the crop, as a fraction of the image's.
        flip: Whether half of the images are mirrored.
        shift: How far the crop may leave the image, as a fraction of its side.
        turn: The largest rotation, in degrees.
        jitter: The largest relative change of brightness, saturation and contrast.
        largest: The largest side of the crop, as a fraction of the image's.
        size: The side of the result in pixels, if not the image's own.
    """

    crop: float = 1.0
    flip: bool = False
    shift: float = 0.0
    turn: float = 0.0
    jitter: float = 0.0
    largest: float = 1.0
    size: int | None = None

    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        """Augment (tasks, examples, channels, height, width) images with values in [0, 1]."""
        uniform = torch.from_numpy(2 * draws.uniform(images.shape[1], 9) - 1).flatten(0, 1)
        uniform = uniform.to(images.dtype).to(images.device, non_blocking=True)
        flat = self._resample(images.flatten(0, 1), uniform[:, :6])
        return (self._recolour(flat, uniform[:, 6:]) if self.jitter else flat).unflatten(0, images.shape[:2])

    def _resample(self, images: Tensor, uniform: Tensor) -> Tensor:
        side = self.largest - (self.largest - self.crop) * uniform[:, :2].abs()
        centre = (1 - side + 2 * self.shift) * uniform[:, 2:4]
        angle = math.radians(self.turn) * uniform[:, 4]
        width, height = side.unbind(1)
        if self.flip:
            width = width.copysign(uniform[:, 5])
        cos, sin = angle.cos(), angle.sin()
        matrix = torch.stack([width * cos, -height * sin, centre[:, 0], width * sin, height * cos, centre[:, 1]], dim=1)
        shape = [*images.shape[:2], *(self.size or side for side in images.shape[2:])]
        grid = F.affine_grid(matrix.view(-1, 2, 3), shape, align_corners=False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)

    def _recolour(self, images: Tensor, uniform: Tensor) -> Tensor:
        brightness, saturation, contrast = (1 + self.jitter * uniform.T)[..., None, None, None]
        grey = images.mean(1, keepdim=True)
        images = grey.lerp(images, saturation)
        images = grey.mean((2, 3), keepdim=True).lerp(images, contrast)
        return images.mul_(brightness).clamp_(0, 1)
