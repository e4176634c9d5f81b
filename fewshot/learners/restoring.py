"""From a learner to a checkpoint's record, and back."""

from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn

from datamodules import InputError
from fewshot.checks.divergence import DivergedError
from fewshot.interfaces.plan import Plan
from fewshot.interfaces.trainable import Trainable
from fewshot.recipes.building import build, weights_to_follow
from fewshot.recipes.recording import LIVE, Recipe, constructor_parameters, describe
from fewshot.records.checkpoint import Checkpoint, CheckpointRecord, read_checkpoint


def record_of(learner: Trainable) -> CheckpointRecord:
    """A learner's record. One that has diverged is refused, so that it replaces no sound checkpoint."""
    if not all(x.isfinite().all() for x in learner.parameters()) or any(x.isnan().any() for x in learner.buffers()):
        raise DivergedError(learner.global_step)
    return CheckpointRecord(
        model=describe(learner),
        attributes=_reassigned(learner),
        plan=learner.plan._asdict() if learner.plan else None,
        preprocessing=learner.preprocessing,
        float64=learner.placement[1] == torch.float64,
        frozen=[name for name, weight in learner.named_parameters() if not weight.requires_grad],
        history=learner.history,
    )


def _reassigned(learner: Trainable) -> dict[str, Any]:
    """The options of this package's classes that now have another value, such as a tuned `lr`."""
    own = next(cls for cls in type(learner).__mro__ if cls.__module__.startswith("fewshot."))
    first = {name: p.default for name, p in constructor_parameters(own).items()}
    now = {name: value for name, value in vars(learner).items() if name in first and describe(value) == value}
    return {name: value for name, value in now.items() if value != learner.init_args.get(name, first[name])}


def forget_altered_network(learner: Trainable) -> None:
    """If layers of one of this package's networks have been replaced, its arguments no longer describe it."""
    recipe = learner.init_args.get("network")
    if isinstance(recipe, dict) and str(recipe["class_path"]).startswith("fewshot."):
        with weights_to_follow():
            if repr(build(recipe)) != repr(learner.network):
                learner.init_args["network"] = LIVE


def apply_record(learner: Trainable, record: CheckpointRecord) -> None:
    if record.float64:
        learner.double()  # Lightning converts only after loading, which would round the weights.
    learner.history, learner.preprocessing, stored = record.history, record.preprocessing, record.model["init_args"]
    same = (stored.get("tasks_per_chunk"), stored.get("compile")) == (learner.tasks_per_chunk, learner.compile_step)
    learner.plan = Plan(**record.plan) if record.plan and same else None


def load_as(
    cls: type, source: str | Path | IO[bytes], trust: Collection[str], strict: bool, changes: dict[str, Any]
) -> Any:
    """A checkpoint's learner as a `cls`, whose module the caller thereby trusts. A base stands for any method."""
    checkpoint = read_checkpoint(Path(source) if isinstance(source, str) else source)
    stored, module = CheckpointRecord.of(checkpoint).model, cls.__module__
    is_base = module.startswith(("fewshot.learners", "fewshot.rl.learner"))
    recipe = {"class_path": stored["class_path"] if is_base else cls}
    trust = trust if module.startswith("fewshot.") else [*trust, module]
    return restore(checkpoint, recipe | {"init_args": stored["init_args"] | changes}, trust, strict)


def restore(checkpoint: Checkpoint, recipe: Recipe, trust: Collection[str] | None, strict: bool = True) -> Any:
    """Build `recipe` with the checkpoint's weights, frozen as they were, in evaluation mode."""
    # A function that built the optimiser is lost, and nothing but training needs it.
    given = {k: v for k, v in recipe["init_args"].items() if not (k in ("optimizer", "schedule") and v == LIVE)}
    frozen = (record := CheckpointRecord.of(checkpoint)).frozen
    with weights_to_follow():
        if isinstance(network := build(given.get("network"), trust), nn.Module):
            _freeze(network, frozen, "network")  # First, since a method may size its own weights by what adapts.
            described, given["network"] = describe(given["network"]), network
        learner = build(recipe | {"init_args": given}, trust)
    if not hasattr(learner, "adapt"):
        raise InputError(f"The checkpoint describes a {type(learner).__name__}, which is not a learner.")
    if isinstance(network, nn.Module):
        learner.init_args["network"] = described
    stored = record.model["init_args"]
    vars(learner).update({k: v for k, v in record.attributes.items() if given.get(k) == stored.get(k)})
    _freeze(learner, frozen, "")
    learner.on_load_checkpoint(checkpoint)
    try:
        learner.load_state_dict(checkpoint["state_dict"], strict)
    except RuntimeError as error:
        raise InputError(
            f"The stored weights do not fit this model: {str(error).splitlines()[1].strip()} Settings that "
            "change the weights' shapes cannot change after training."
        ) from error
    return learner.eval()


def _freeze(module: nn.Module, frozen: list[str] | None, prefix: str) -> None:
    for name, weight in module.named_parameters(prefix) if frozen is not None else ():
        weight.requires_grad_(name not in (frozen or ()))
