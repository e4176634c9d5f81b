"""The `fewshot` entry of a checkpoint: what it holds, reading it in any released format, and building its learner."""

import io
import zipfile
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn

from datamodules import InputError
from fewshot.execution.diagnosis import DivergedError
from fewshot.execution.plan import Plan
from fewshot.recipes.building import build, weights_to_follow
from fewshot.recipes.migrations import migrated
from fewshot.recipes.recording import LIVE, Recipe, constructor_parameters, describe
from fewshot.training.leaks import Seen

CHECKPOINT_FORMAT = 3
Checkpoint = dict[str, Any]


@dataclass
class History:
    """What training has settled about a learner, beyond its weights.

    Attributes:
        objective: What its training data declared.
        transductive: Whether it was measured to let queries inform each other.
        pretrained_norms: The batch-norm layers that came with statistics. `None` until it first trains.
        pretraining: The method, steps and seconds of the run that its network started from.
        seen: The classes that it, or that run, trained on.
    """

    objective: str | None = None
    transductive: bool = False
    pretrained_norms: list[str] | None = None
    pretraining: dict[str, Any] | None = None
    seen: Seen = field(default_factory=Seen)


def record_of(learner: Any) -> dict[str, Any]:
    """A `MetaLearner` as primitives. One that has diverged is refused, so that it replaces no sound checkpoint."""
    if not all(x.isfinite().all() for x in learner.parameters()) or any(x.isnan().any() for x in learner.buffers()):
        raise DivergedError(learner.global_step)
    return asdict(learner.history) | {
        "format": CHECKPOINT_FORMAT,
        "model": describe(learner),
        "attributes": _reassigned(learner),
        "plan": learner.plan and learner.plan._asdict(),
        "preprocessing": learner.preprocessing,
        "float64": learner.placement[1] == torch.float64,
        "frozen": [name for name, weight in learner.named_parameters() if not weight.requires_grad],
    }


def _reassigned(learner: Any) -> dict[str, Any]:
    """The options of this package's classes that now have another value, such as a tuned `lr`."""
    own = next(cls for cls in type(learner).__mro__ if cls.__module__.startswith("fewshot."))
    first = {name: p.default for name, p in constructor_parameters(own).items()}
    now = {name: value for name, value in vars(learner).items() if name in first and describe(value) == value}
    return {name: value for name, value in now.items() if value != learner.init_args.get(name, first[name])}


def forget_altered_network(learner: Any) -> None:
    """If layers of one of this package's networks have been replaced, its arguments no longer describe it."""
    recipe = learner.init_args.get("network")
    if isinstance(recipe, dict) and str(recipe["class_path"]).startswith("fewshot."):
        with weights_to_follow():
            if repr(build(recipe)) != repr(learner.network):
                learner.init_args["network"] = LIVE


def apply_record(learner: Any, checkpoint: Checkpoint) -> None:
    record = upgraded(checkpoint)["fewshot"]
    if record["float64"]:
        learner.double()  # Lightning converts only after loading, which would round the weights.
    learner.history = History(**{f.name: record[f.name] for f in fields(History)})
    learner.history.seen = Seen(**record["seen"])
    learner.preprocessing = record["preprocessing"]
    stored = record["model"]["init_args"]
    same = (stored.get("tasks_per_chunk"), stored.get("compile")) == learner.wishes()[:2]
    learner.plan = Plan(**record["plan"]) if record["plan"] and same else None


def upgraded(checkpoint: Checkpoint) -> Checkpoint:
    """Bring a checkpoint to the present format, in place."""
    record = checkpoint["fewshot"]
    if record["format"] == 1:
        run, plan, arguments = record.get("run", {}), record["plan"], record["model"]["init_args"]
        # Every layer took its statistics as `normalisation` said, and classes were known by name alone.
        history = History(
            pretrained_norms=[], pretraining=run.pop("pretraining", None), seen=Seen(run.pop("trained_on", {}))
        )
        if arguments.get("normalisation") == "running" and "inner_steps" in arguments:  # It could not estimate any.
            keys = (key.removeprefix("network.").rpartition(".") for key in checkpoint["state_dict"])
            history.pretrained_norms = [layer for layer, _, buffer in keys if buffer == "running_var"]
        record |= asdict(history) | {"frozen": None, "attributes": {}}
        run.pop("best", None)
        # A plan that was asked for could be dropped.
        if plan and plan["tasks_per_chunk"] < (arguments.get("tasks_per_chunk") or 0):
            arguments["tasks_per_chunk"] = None
        if plan and plan["mode"] != "compiled" and arguments.get("compile"):
            arguments["compile"] = None
        # Each step set every group's rate from the learner's.
        for optimizer in checkpoint.get("optimizer_states", ()):
            for group in optimizer["param_groups"]:
                group |= {"full_lr": arguments.get("lr", 0.001), "scheduled_lr": group["lr"]}
    record["format"] = CHECKPOINT_FORMAT
    record["model"] = migrated(record["model"])
    return checkpoint


def read_checkpoint(source: Path | IO[bytes], name: object = None) -> Checkpoint:
    """Load tensors and primitives only."""
    name = name or source
    try:
        file = io.BytesIO(source.read_bytes() if isinstance(source, Path) else source.read())
        # torch.load does not look at the archive's checksums.
        if zipfile.ZipFile(file).testzip():
            raise zipfile.BadZipFile
        file.seek(0)
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        if (version := int(checkpoint["fewshot"]["format"])) <= CHECKPOINT_FORMAT:
            return upgraded(checkpoint)
    except Exception as error:  # A damaged file can raise almost anything.
        raise InputError(
            f"{name} is truncated, corrupt or not a fewshot checkpoint ({type(error).__name__}). "
            "Restore it from a copy, or use the run's other checkpoint."
        ) from error
    raise InputError(f"{name} has format {version}, which needs a newer fewshot. Upgrade the package.")


def load_as(
    cls: type, source: str | Path | IO[bytes], trust: Collection[str], strict: bool, changes: dict[str, Any]
) -> Any:
    """A checkpoint's learner as a `cls`, whose module the caller thereby trusts. A base stands for any method."""
    checkpoint = read_checkpoint(Path(source) if isinstance(source, str) else source)
    stored, module = checkpoint["fewshot"]["model"], cls.__module__
    recipe = {"class_path": stored["class_path"] if module.startswith("fewshot.learners") else cls}
    trust = trust if module.startswith("fewshot.") else [*trust, module]
    return restore(checkpoint, recipe | {"init_args": stored["init_args"] | changes}, trust, strict)


def restore(checkpoint: Checkpoint, recipe: Recipe, trust: Collection[str] | None, strict: bool = True) -> Any:
    """Build `recipe` with the checkpoint's weights, frozen as they were, in evaluation mode."""
    # A function that built the optimiser is lost, and nothing but training needs it.
    given = {k: v for k, v in recipe["init_args"].items() if not (k in ("optimizer", "schedule") and v == LIVE)}
    frozen = checkpoint["fewshot"]["frozen"]
    with weights_to_follow():
        if isinstance(network := build(given.get("network"), trust), nn.Module):
            _freeze(network, frozen, "network")  # First, since a method may size its own weights by what adapts.
            described, given["network"] = describe(given["network"]), network
        learner = build(recipe | {"init_args": given}, trust)
    if not hasattr(learner, "adapt"):
        raise InputError(f"The checkpoint describes a {type(learner).__name__}, which is not a learner.")
    if isinstance(network, nn.Module):
        learner.init_args["network"] = described
    stored = checkpoint["fewshot"]["model"]["init_args"]
    vars(learner).update(
        {k: v for k, v in checkpoint["fewshot"]["attributes"].items() if given.get(k) == stored.get(k)}
    )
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
