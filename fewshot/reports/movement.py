"""How far adapting moves each layer."""

from collections import defaultdict
from itertools import chain

from datamodules import EpisodicDataModule, Split
from fewshot.adaptation.probing import probing
from fewshot.adaptation.task import last, no_graph, running
from fewshot.methods.maml import MAML


def layer_movement(learner: MAML, data: EpisodicDataModule, split: Split) -> dict[str, float]:
    """‖θ′ − θ‖ of each layer's weights, on the split's first episode."""
    device, dtype = learner.placement
    with no_graph(), probing(learner), running(device, objective=data.objective):
        x, y, _, _ = data.episode(split, 0).to(device, dtype)
        steps = learner.adapt_steps(x, y)
        first = next(steps)
        before, after = first.weights or {}, last(chain([first], steps)).weights or {}
        squares: dict[str, float] = defaultdict(float)
        for name, weight in before.items():
            squares[name.rpartition(".")[0] or name] += (after[name] - weight).square().sum().item()
    return {layer: total**0.5 for layer, total in squares.items()}
