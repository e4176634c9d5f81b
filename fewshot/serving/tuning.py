"""Fine-tuning a backbone on the support set, where a trial on part of it shows that this helps the rest."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from datamodules import InputError
from datamodules.sampling.randomness import global_seed
from fewshot.serving.copies import Copies
from fewshot.serving.encoders import Encoder
from fewshot.serving.head import DiscriminantEnsemble, fit_weights
from fewshot.serving.held_out import HeldOut, familiarity, shuffled_within_classes, split_off

_HELD_OUT_EVERY, _FEWEST_HELD_OUT = 4, 4
_WARMUP = 0.1


class Recipe(NamedTuple):
    """`share` of the weights, from the last layer down, train at `lr` under a cosine classifier of that `scale`."""

    share: float
    lr: float
    scale: float
    epochs: int
    batch: int
    fewest_steps: int


# Chosen on the validation domains of scripts/own_data/domains.py.
RECIPES = {"text": Recipe(0.5, 3e-4, 25.0, 4, 32, 20), "image": Recipe(0.67, 4e-5, 10.0, 4, 16, 16)}


class TuningResult(NamedTuple):
    """Accuracy and loss on the `examples` that the trial held out, as (frozen, tuned)."""

    kept: bool
    examples: int
    accuracy: tuple[float, float]
    loss: tuple[float, float]

    def __str__(self) -> str:
        return (
            f"Tuning was {'kept' if self.kept else 'dropped'}: on {self.examples} held-out examples, it took accuracy "
            f"from {self.accuracy[0]:.1%} to {self.accuracy[1]:.1%}, "
            f"and loss from {self.loss[0]:.3f} to {self.loss[1]:.3f}."
        )


class TuningTrial(NamedTuple):
    """A tuned backbone has learned its support set by heart, so only the trial can calibrate it."""

    weights: Tensor
    held_out: HeldOut
    familiarity: Tensor


def tunable(encoder: Encoder) -> dict[str, nn.Parameter]:
    tables = {id(layer.weight) for layer in encoder.network.modules() if isinstance(layer, nn.Embedding)}
    named = [(name, weight) for name, weight in encoder.network.named_parameters() if id(weight) not in tables]
    above = torch.tensor([weight.numel() for _, weight in reversed(named)]).cumsum(0)
    return dict(named[-max(1, int((above <= RECIPES[encoder.kind].share * above[-1]).sum())) :])


def tune(
    encoder: Encoder, items: Sequence[Any], x: Tensor, y: Tensor, copies: Copies, seed: int
) -> tuple[TuningResult, TuningTrial | None]:
    """Leave the encoder tuned on all `items`, or as it was. `x` holds their features before tuning."""
    if not list(encoder.network.parameters()):
        raise InputError("Character n-grams label these texts best, and cannot be tuned. Name a backbone to tune.")
    out = shuffled_within_classes(y.cpu(), seed)
    staying, out = split_off(out[torch.isin(out, copies.examined)][::_HELD_OUT_EVERY], y.cpu(), copies.groups)
    if len(out) < _FEWEST_HELD_OUT:
        raise InputError(
            "Tuning is checked on a quarter of the examples, and needs at least 13 in classes of two or more. "
            "Add examples, or do without it."
        )
    kept = staying.nonzero()[:, 0]
    weights, truth = tunable(encoder), y[out].cpu()
    before = {name: weight.detach().clone() for name, weight in weights.items()}

    def trial(features: Tensor) -> TuningTrial:
        scores = DiscriminantEnsemble(features[kept], y[kept])(features[out]).cpu()
        mixture = fit_weights(scores, truth)
        return TuningTrial(mixture, HeldOut(out, scores @ mixture), familiarity(features[out], features[kept]).cpu())

    _train(encoder, weights, [items[i] for i in kept], x[kept], y[kept], seed)
    features = encoder.embed(items)
    encoder.network.load_state_dict(before, strict=False)
    frozen, tuned = trial(x), trial(features if features.isfinite().all() else x)
    logits = frozen.held_out.outputs, tuned.held_out.outputs
    accuracy: Any = tuple((z.argmax(1) == truth).float().mean().item() for z in logits)
    loss: Any = tuple(F.cross_entropy(z, truth).item() for z in logits)
    verdict = TuningResult(loss[1] < loss[0] and accuracy[1] >= accuracy[0], len(out), accuracy, loss)
    if verdict.kept:
        _train(encoder, weights, items, x, y, seed)
    return verdict, tuned if verdict.kept else None


def _train(
    encoder: Encoder, weights: dict[str, nn.Parameter], items: Sequence[Any], x: Tensor, y: Tensor, seed: int
) -> None:
    """Pull each example towards its class's first direction. Dropout stays off, and batch norm keeps its statistics."""
    recipe, counts = RECIPES[encoder.kind], y.bincount().float()
    means = x.new_zeros(len(counts), x.shape[1]).index_add(0, y, x) / counts[:, None]
    centre = means.mean(0)
    directions = nn.Parameter(F.normalize(means - centre))
    each = math.ceil(len(y) / recipe.batch)
    steps = each * max(recipe.epochs, math.ceil(recipe.fewest_steps / each))
    groups: Any = [
        {"params": [weight.requires_grad_() for weight in weights.values()]},
        {"params": [directions], "lr": 1e-3},
    ]
    optimiser = torch.optim.AdamW(groups, recipe.lr, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda i: min((i + 1) / (_WARMUP * steps), 1 - i / steps))
    with torch.enable_grad(), global_seed(seed):
        batches = (rows for _ in range(steps // each) for rows in torch.randperm(len(y)).tensor_split(each))
        for rows in tqdm(batches, "Tuning", steps, unit="step", leave=False, delay=0.5, mininterval=1):
            cosines = F.normalize(encoder.embed([items[i] for i in rows]) - centre) @ F.normalize(directions).T
            F.cross_entropy(recipe.scale * cosines, y[rows], 1 / counts).backward()
            nn.utils.clip_grad_norm_(weights.values(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    encoder.network.requires_grad_(False)
