"""Result files."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

from datamodules import InputError
from datamodules.files import atomic_write

RESULT_FORMAT = 1
Result = dict[str, Any]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_result(path: Path, result: Result) -> None:
    """One field to a line, which keeps a result short enough to read."""
    lines = (f"  {json.dumps(key)}: {json.dumps(_finite(value))}" for key, value in result.items())
    with atomic_write(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_result(path: Path) -> Result:
    try:
        result = json.loads(path.read_bytes())
        version = int(result["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged or not a result file. Run `fewshot test` again.") from error
    if version > RESULT_FORMAT:
        raise InputError(f"{path} has format {version}, which needs a newer fewshot. Upgrade the package.")
    if missing := {"episodes", "loss", "per_episode", "data", "model", "checkpoint", "training"} - result.keys():
        raise InputError(f"{path} is damaged: it lacks {min(missing)!r}. Run `fewshot test` again.")
    return result


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def headline(result: Result) -> str:
    """The scores, with the interval, the episode count and the protocol that give them meaning."""

    def shown(value: float | None, scale: float = 1, digits: str = ".4g") -> str:
        return "n/a" if value is None else format(value * scale, digits)

    loss, ways = result["loss"], f"{result['ways']}-way " if result["ways"] else ""
    scores = f"loss {shown(loss['mean'])} ± {shown(loss['ci95'], digits='.2g')} (median {shown(loss['median'])})"
    adapting = f", {steps} adaptation step(s)" if (steps := result["curve"]["steps"][-1]) else ""
    if accuracy := result.get("accuracy"):
        scores = f"accuracy {shown(accuracy['mean'], 100, '.2f')}% ± {shown(accuracy['ci95'], 100, '.2f')}, {scores}"
    return (
        f"{result['method']}, {ways}{result['shots']}-shot, {result['queries']} queries, "
        f"{'TRANSDUCTIVE' if result['transductive'] else 'inductive'}{adapting}, "
        f"weights of step {result['checkpoint']['step']}\n"
        f"{scores}\n95% intervals over {result['episodes']} {result['split']} episodes"
        + (f", of which {result['diverged']} diverged" if result["diverged"] else "")
    )
