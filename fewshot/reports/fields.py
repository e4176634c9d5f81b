"""The picture of a neural field: an image as the learner has it at each adaptation step."""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from datamodules import Episode
from datamodules.sources.pixels import coordinates
from fewshot.interfaces.method import Method

_MOST_STEPS = 6


def images_by_step(learner: Method, episodes: Sequence[Episode], size: int, fitting: bool) -> Figure:
    """A row for each image: any given pixels, the prediction at each step with its PSNR, and the truth."""
    rows = [_row(learner, episode, size, fitting) for episode in episodes]
    figure = Figure(figsize=(1.35 * len(rows[0]), 1.65 * len(rows)), layout="constrained")
    for axes, (title, pixels) in zip(figure.subplots(len(rows), len(rows[0])).flat, sum(rows, []), strict=True):  # noqa: RUF017
        axes.imshow(pixels.view(size, size, -1).clamp(0, 1).float().cpu(), cmap="gray", vmin=0, vmax=1)
        axes.set_title(title, fontsize=9)
        axes.set(xticks=[], yticks=[])
    return figure


def _row(learner: Method, episode: Episode, size: int, fitting: bool) -> list[tuple[str, Tensor]]:
    x, y, queries, targets = episode

    def places(inputs: Tensor) -> Tensor:
        row, column = ((inputs + 1) * (size - 1) / 2).round().long().T
        return row * size + column

    given = y.new_full((size * size, y.shape[1]), 0.5).index_put((places(x),), y)
    row = [] if fitting else [(f"{len(y)} pixels\ngiven", given)]
    images = [predict(coordinates(size).to(x))[:, : y.shape[1]] for predict in learner.adapt_steps(x, y)]
    for step in torch.linspace(0, len(images) - 1, min(len(images), _MOST_STEPS)).round().int().tolist():
        psnr = -10 * (images[step][places(queries)] - targets).square().mean().log10()
        row.append((f"{f'step {step}' if len(images) > 1 else 'predicted'}\n{psnr:.1f} dB", images[step]))
    return [*row, ("true", given.index_put((places(queries),), targets))]
