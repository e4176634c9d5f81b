"""What `validate` and `test` print and write."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from datamodules import EpisodicDataModule, InputError, Split
from datamodules.tasks import digest_of
from fewshot.figures import evaluation_figures
from fewshot.learner import MetaLearner
from fewshot.runs import provenance
from fewshot.runs.checkpoints import Checkpoint, read_checkpoint
from fewshot.runs.folder import MAY_CHANGE, Config, RunFolder, flatten
from fewshot.runs.results import RESULT_FORMAT, Result, file_hash, headline, read_result, write_result


def describe_scores(learner: MetaLearner, data: EpisodicDataModule, split: Split, model: Config) -> Result:
    """The part of a result that says what was measured, and how."""
    assert learner.scores is not None
    return {
        "format": RESULT_FORMAT,
        "method": type(learner).__name__,
        "split": split,
        **data.eval_size._asdict(),
        "transductive": learner.transductive,
        **learner.scores.summary(),
        "data": {
            "name": type(data).__name__,
            "fingerprint": data.tasks(split).fingerprint,
            "eval_seed": data.eval_seed,
        },
        "model": model,
        "versions": provenance.versions(),
    }


def describe_run(folder: RunFolder, trained: Config, scored: Checkpoint, path: Path, choice: str) -> Result:
    """The part that says where the weights came from. The cost is the whole run's, past its best checkpoint."""
    last = scored
    with suppress(InputError):  # Without the last checkpoint, the best is still worth scoring.
        last = read_checkpoint(folder.last)
    run = last["fewshot"]["run"]
    facts = {key: run[key] for key in ("finished", "fingerprint", "seconds", "hardware", "pretraining", "validations")}
    hidden = {*MAY_CHANGE, "seed_everything", "init_from"}
    settings = {key: value for key, value in flatten(trained).items() if key not in hidden and value is not None}
    return {
        "preset": trained.get("preset"),
        "seed": trained.get("seed_everything"),
        "training": {"settings": settings, "steps": last["global_step"], "plan": last["fewshot"]["plan"], **facts},
        "checkpoint": {"choice": choice, "step": scored["global_step"], "sha256": file_hash(path)},
    }


def file_name(command: str, changes: dict[str, tuple[Any, Any]]) -> str:
    """`test` under the run's own protocol, and a name that tells any other apart."""
    exact = "".join(f"-{key.rpartition('.')[2]}={new}" for key, (_, new) in changes.items())
    safe = re.sub(r"[^\w.=-]+", "_", exact)[:80]
    return command + (safe if safe == exact else f"{safe}-{digest_of(exact.encode())[:8]}")


def save(result: Result, path: Path, output: str | None, learner: MetaLearner, data: EpisodicDataModule) -> None:
    print(headline(result))
    if output:
        write_result(Path(output), result)
        print(f"Wrote {output}")
    try:
        # The same options over files that have been edited are another protocol too.
        with suppress(FileNotFoundError, InputError):
            if read_result(path)["data"] != result["data"]:
                path = path.with_stem(f"{path.stem}-{result['data']['fingerprint'][:8]}")
        write_result(path, result)
    except OSError as error:
        if output:
            return
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file with --output.") from error
    print(f"Wrote {path}")
    for name, figure in evaluation_figures(learner, data, result["split"]).items():
        figure.savefig(picture := path.with_name(f"{path.stem}-{name}.png"))
        print(f"Wrote {picture}")
