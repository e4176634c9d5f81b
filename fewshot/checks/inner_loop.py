"""Refusing an inner loop that can change nothing, and a part of one that can never be learned."""

import torch

from datamodules import Episode, EpisodicDataModule, InputError
from fewshot.adaptation.forward import swapped
from fewshot.adaptation.probing import probing
from fewshot.adaptation.task import no_graph, running
from fewshot.interfaces.method import Method


def require_adaptation(learner: Method, data: EpisodicDataModule) -> None:
    """Raise `InputError` if the steps leave the predictions as they were, on a small task and on a whole one."""

    def changes(episode: Episode, dtype: torch.dtype | None = None) -> bool:
        with no_graph(), probing(learner, dtype=dtype), running(learner.placement[0], objective=data.objective):
            x, y, _, _ = episode.to(*learner.placement)
            # What the method learns, such as a loss or a rate, may well start at zero.
            own = _own_parameters(learner).values()
            with swapped(learner, {id(w): (w + 0.01 * torch.rand_like(w)).requires_grad_() for w in own}):
                predictors = learner.adapt_steps(x, y)
                before = next(predictors)(x)
                return any(not torch.equal(predict(x), before) for predict in predictors)

    if changes(data.sample("train")) or changes(whole := data.episode("train", 0)):
        return
    try:
        is_stuck = not changes(whole, torch.float64)  # A small step may be lost in float32's rounding.
    except (RuntimeError, TypeError):  # Not every network runs in float64.
        is_stuck = True
    if is_stuck:
        raise InputError(
            f"{type(learner).__name__}'s inner steps change nothing, because the weights that adapt get no gradient. "
            "A head of zeros that does not adapt is one cause: set --model.network.head_std to null. Weights in "
            "--model.adapted that the output does not depend on are another. An `inner_loss` of your own must run "
            "the network through `predict`, with no `detach`."
        )


def require_meta_gradients(learner: Method, data: EpisodicDataModule) -> None:
    """Raise `InputError` if the outer loss does not depend on one of the method's own parameters."""
    if not (own := _own_parameters(learner)):
        return
    with torch.enable_grad(), probing(learner), running(learner.placement[0], objective=data.objective):
        loss = learner.meta_loss(data.episode("train", 0).to(*learner.placement)).loss
        gradients = torch.autograd.grad(loss, list(own.values()), allow_unused=True)
    if unreached := [name for name, gradient in zip(own, gradients, strict=True) if gradient is None]:
        raise InputError(
            f"{type(learner).__name__}'s {unreached[0]} would never be trained, because a first-order method does not "
            "differentiate its inner gradients. Subclass MAML or ImplicitMAML, or freeze that parameter."
        )


def _own_parameters(learner: Method) -> dict[str, torch.Tensor]:
    return {name: w for name, w in learner.named_parameters() if w.requires_grad and not name.startswith("network.")}
