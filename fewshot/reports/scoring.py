"""Scoring a stored run, and saying exactly what was measured."""

import copy
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from lightning import Trainer

from datamodules import ClassTasks, InputError, Split, TaskStream
from datamodules.storage.digests import digest_of
from fewshot.checks.trials import definitions
from fewshot.learners.learner import Learner
from fewshot.recipes.building import assign, flatten
from fewshot.reports.results import Metric, Result, ScoredCheckpoint, ScoredData, ScoredObjective, Training
from fewshot.runs import provenance
from fewshot.runs.folder import MAY_CHANGE, names_lists
from fewshot.runs.protocol import Changes, Protocol, prepare
from fewshot.runs.stored import StoredRun


def evaluate(
    run_dir: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    split: Literal["val", "test"] = "test",
    checkpoint: Literal["best", "last"] = "best",
    trust: Collection[str] = (),
    trainer: Trainer | None = None,
) -> dict[str, Any]:
    """What `fewshot test` writes to a result file, under the same checks. This writes nothing.

    Examples:
        >>> fewshot.evaluate("runs/maml", {"data.shots": 5})["loss"]["mean"]  # doctest: +SKIP

    Args:
        run_dir: The run's folder.
        changes: Other settings than the run's, by their dotted names: `{"data.shots": 5, "model": "fewshot.TIM"}`.
        split: Which episodes to score.
        checkpoint: Which weights to score.
        trust: Modules whose classes the run may build, beyond this package's.
        trainer: By default, a quiet one on one device.
    """
    changes = dict(changes or {})
    method = changes.pop("model") if isinstance(changes.get("model"), str) else None
    run = StoredRun(run_dir, checkpoint, trust).under(method)
    settings = copy.deepcopy(run.settings)
    settings["model"]["class_path"] = method or settings["model"]["class_path"]
    for option, value in changes.items():
        if not option.startswith(("model.", "data.")) and option not in ("model", "data"):
            raise InputError(f"Only the `model` and `data` options can change, and not {option!r}. Pass a `trainer`.")
        assign(settings, option, value)
    quiet: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    protocol = prepare(run, settings, split, changes.keys())
    return score(run, protocol, split, trainer or Trainer(devices=1, **quiet, **settings["trainer"])).as_dict()


def score(run: StoredRun, protocol: Protocol, split: Split, trainer: Trainer) -> Result:
    learner, data = protocol.learner, protocol.data
    (trainer.validate if split == "val" else trainer.test)(learner, data, verbose=False)
    if trainer.strategy.reduce_boolean_decision(trainer.strategy.broadcast(run.sha256) != run.sha256, all=False):
        raise InputError("The processes read different checkpoints, because `fit` was writing one. Run this again.")
    run.require_own_weights(learner)
    assert learner.scores is not None
    tasks = data.tasks(split)
    return Result(
        method=type(learner).__name__,
        network_of=run.source_method,
        preset=run.config.get("preset"),
        seed=run.config.get("seed_everything"),
        split=split,
        **data.protocol(),
        transductive=learner.transductive,
        objective=_describe_objective(learner, data, split),
        **learner.scores.summary(),
        data=ScoredData(
            type(data).__name__,
            _source(protocol),
            data.tasks(split).fingerprint,
            data.eval_seed,
            tasks.class_count if isinstance(tasks, ClassTasks) else None,
        ),
        model=protocol.settings["model"],
        changes={option: new for option, (_, new) in protocol.changes.items()},
        versions=provenance.versions(),
        training=_describe_training(run),
        checkpoint=ScoredCheckpoint(run.choice, run.checkpoint["global_step"], run.sha256),
    )


def _source(protocol: Protocol) -> str | None:
    """The end of the path of a user's own data, which its class's name does not tell from any other."""
    root = flatten(protocol.settings["data"]).get("root")
    return "/".join(Path(root).absolute().parts[-2:]) if root and protocol.data.splitter else None


def _describe_objective(learner: Learner, data: TaskStream, split: Split) -> ScoredObjective:
    (objective, texts), (monitor, directions) = definitions(learner, data, split), learner.ranking(data)
    metrics = {name: Metric(directions.get(name), text) for name, text in texts.items()}
    return ScoredObjective(objective, monitor, metrics)


def _describe_training(run: StoredRun) -> Training:
    record, hidden = run.last, {*MAY_CHANGE, "seed_everything", "init_from"}
    facts = record.run or run.facts
    settings = {
        key: x for key, x in flatten(run.config).items() if not (key in hidden or x is None or names_lists(key, x))
    }
    return Training(
        settings=settings,
        steps=run.last_step,
        plan=record.plan,
        pretraining=record.history.pretraining,
        finished=facts.finished,
        fingerprint=facts.fingerprint,
        seconds=facts.seconds,
        hardware=facts.hardware,
        validations=facts.validations,
    )


def file_name(command: str, changes: Changes) -> str:
    """`test` under the run's own protocol, and a name that tells any other apart."""
    exact = "".join(f"-{key.rpartition('.')[2]}={new}" for key, (_, new) in changes.items())
    safe = re.sub(r"[^\w.=-]+", "_", exact)[:80]
    return command + (safe if safe == exact else f"{safe}-{digest_of(exact.encode())[:8]}")


def place_of(path: Path, fingerprint: str) -> Path:
    """Where in its run a result belongs. The same options over edited files are another protocol too."""
    with suppress(FileNotFoundError, InputError):
        if Result.read(path).data.fingerprint != fingerprint:
            return path.with_stem(f"{path.stem}-{fingerprint[:8]}")
    return path
