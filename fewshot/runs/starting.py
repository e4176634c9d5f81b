"""Starting a learner's network from another run, a checkpoint or a state dict."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from datamodules import InputError
from datamodules.storage.digests import digest_of
from fewshot.adaptation.backbone import head_name
from fewshot.learners.learner import Learner
from fewshot.recipes.building import flatten
from fewshot.recipes.recording import class_path
from fewshot.records.checkpoint import Checkpoint, CheckpointRecord, has_record, read_checkpoint
from fewshot.records.classes import TrainingClasses
from fewshot.runs.folder import MAY_CHANGE, RunFolder
from fewshot.runs.loading import find_checkpoint

_DEEPEST_WRAPPER = 5


class Matched(NamedTuple):
    """What `init_from` did, by the names of tensors.

    Attributes:
        copied: The network's tensors that it set.
        fresh: Those that it left, because the source has none of that name and shape, or only another task's head.
        unused: The source's tensors that went nowhere.
    """

    copied: list[str]
    fresh: list[str]
    unused: list[str]

    def __str__(self) -> str:
        def listed(names: list[str]) -> str:
            return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")

        unmatched = (("Not matched, so left as built", self.fresh), ("Not used", self.unused))
        return " ".join([f"Copied {len(self.copied)} tensor(s).", *(f"{a}: {listed(b)}." for a, b in unmatched if b)])


def init_from(learner: Learner, source: str | Path | Mapping[str, Any]) -> Matched:
    """Copy whatever matches by name and shape into the learner's network, and say what did not.

    From one of this package's runs, the `head` is left out, because it belongs to that run's tasks. The learner
    also takes over the record of the classes that the run trained on.

    Examples:
        >>> fewshot.init_from(fewshot.ProtoNet(fewshot.MLP(1)), "runs/maml").copied  # doctest: +SKIP

    Args:
        learner: One that has not trained yet.
        source: A run folder, a checkpoint, a state dict, or a `.pt`, `.pth` or `.safetensors` file of one.
    """
    name = "the starting weights" if isinstance(source, Mapping) else source
    stored = dict(source if isinstance(source, Mapping) else _read(find_checkpoint(source)))
    own, is_run = learner.network.state_dict(), has_record(stored)
    tensors = _tensors(stored["state_dict"] if is_run else stored)
    tensors = {key: x for key, x in tensors.items() if not is_run or key.startswith("network.")}
    if is_run:
        _require_same_architecture(stored, learner, name)
    head = f"{head_name(learner.network)}."
    places = _places(tensors, {key: x for key, x in own.items() if not (is_run and key.startswith(head))})
    # Any two norm layers of one width would match, so a matrix or a filter must.
    if not any(own[key].ndim > 1 for key in places):
        raise InputError(
            f"The network in {name} differs from this one: no weight has the same name and shape. It starts with "
            f"{next(iter(tensors), 'no tensor')}, and this one with {next(iter(own), 'none')}. "
            "Set --model.network to match."
        )
    learner.network.load_state_dict({key: tensors[theirs] for key, theirs in places.items()}, strict=False)
    learner.weights_replaced()
    if is_run:
        _inherit(learner, stored, source)
    else:
        digest = digest_of(*(own[key].detach().cpu().flatten().view(torch.uint8).numpy().tobytes() for key in places))
        learner.history.pretraining = {"method": "a state dict", "steps": None, "seconds": None, "source": digest}
    used = set(places.values())
    return Matched(list(places), [key for key in own if key not in places], [key for key in tensors if key not in used])


def _inherit(learner: Learner, checkpoint: Checkpoint, source: object) -> None:
    """Take over what a run has seen, and note it as the learner's pre-training."""
    record = CheckpointRecord.of(checkpoint)
    run, earlier = record.run, record.history.pretraining or {}
    learner.history.seen.add(record.history.seen)
    if run:
        learner.history.seen.add(TrainingClasses(validated=run.validated_on, validated_looks=run.validated_looks))
    learner.history.pretraining = {
        "method": str(record.model["class_path"]).rpartition(".")[2],
        "steps": checkpoint["global_step"],
        "seconds": run.seconds + (earlier.get("seconds") or 0) if run else None,
        "hardware": run.hardware if run else None,
        "source": _origin(record, checkpoint["global_step"], source),
    }


def _origin(record: CheckpointRecord, step: int | None, source: object) -> str:
    """A digest of how a run was trained, less its seed, so that runs which start from its seeds count as seeds too."""
    settings: dict[str, Any] = {}
    if isinstance(source, str | Path):
        with suppress(InputError):
            settings = flatten(RunFolder(find_checkpoint(source).resolve().parents[1]).read_config())
    settings |= flatten(record.model, "model")
    lasting = {key: x for key, x in settings.items() if key not in {*MAY_CHANGE, "seed_everything", "init_from"}}
    # A folder stands for whichever step validated best.
    step = None if isinstance(source, str | Path) and Path(source).is_dir() else step
    earlier, fingerprint = (record.history.pretraining or {}).get("source"), record.run and record.run.fingerprint
    return digest_of(json.dumps([lasting, fingerprint, step, earlier], sort_keys=True, default=str).encode())


def _read(path: Path) -> Mapping[str, Any]:
    try:
        stored = (
            torch.load(path, map_location="cpu", weights_only=True)
            if path.suffix != ".safetensors"
            else _safetensors(path)
        )
        dict(stored)
    except Exception as error:  # A damaged file can raise almost anything.
        raise InputError(
            f"{path} is not a checkpoint or a state dict of plain tensors ({type(error).__name__}). Save one with "
            "torch.save(network.state_dict(), path)."
        ) from error
    return read_checkpoint(path) if has_record(stored) else stored


def _safetensors(path: Path) -> Mapping[str, Tensor]:
    from safetensors.torch import load_file

    return load_file(path)


def _tensors(stored: Mapping[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    """Every named tensor, at any depth. An optimiser's state goes by number, and is passed over."""
    found: dict[str, Tensor] = {}
    for key, value in stored.items():
        if isinstance(key, str) and isinstance(value, Tensor | Mapping):
            found |= {prefix + key: value} if isinstance(value, Tensor) else _tensors(value, f"{prefix}{key}.")
    return found


def _places(theirs: Mapping[str, Tensor], ours: Mapping[str, Tensor]) -> dict[str, str]:
    """Our names against theirs, under the wrappers, such as `module.` or `backbone.`, that match the most tensors."""

    def splits(name: str) -> list[tuple[str, str]]:
        ends = [0, *(i + 1 for i, char in enumerate(name) if char == ".")]
        return [(name[:end], name[end:]) for end in ends[: _DEEPEST_WRAPPER + 1]]

    # One layer's `weight` and `bias` could match any other's, so a wrapper must hold a good part of the source.
    sizes, sources = Counter(prefix for name in theirs for prefix, _ in splits(name)), defaultdict(list)
    for name, x in theirs.items():
        for there, rest in splits(name):
            if 3 * sizes[there] > len(theirs):
                sources[rest, x.shape].append(there)
    options: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name, x in ours.items():
        for here, rest in splits(name):
            for there in sources[rest, x.shape]:
                options[there, here][name] = there + rest
    return max(options.values(), key=len, default={})


def _require_same_architecture(checkpoint: Checkpoint, learner: Learner, source: object) -> None:
    """Shapes alone would not tell a pooled network from a strided one."""
    theirs, network = CheckpointRecord.of(checkpoint).model["init_args"].get("network") or {}, learner.network
    if theirs.get("class_path") == class_path(type(network)):
        for option in getattr(network, "defined_by", ()):
            if (value := theirs["init_args"].get(option)) != vars(network)["init_args"].get(option):
                raise InputError(
                    f"The network in {source} differs from this one: {option} is {value} there. "
                    "Set --model.network to match."
                )
