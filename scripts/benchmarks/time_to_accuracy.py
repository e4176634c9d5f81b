"""Time each library from its command to a validation accuracy, one process at a time, on one thread.

Peers: scripts/install_learn2learn.sh, then pip install --no-deps easyfsl.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

EPISODES = 200


class Race(NamedTuple):
    """`options` shorten the preset to about the fewest steps that reach the `target`."""

    target: float
    options: str
    library: str
    own_recipe: str


RACES = {
    "omniglot-maml": Race(0.95, "--data.tasks_per_step 1 --trainer.max_steps 95", "learn2learn", "learn2learn_example"),
    "omniglot-protonet": Race(0.97, "--trainer.max_steps 160", "easyfsl.methods", "easyfsl_by_the_paper"),
}
WHO = "ours", "our-recipe", "own-recipe"


def now() -> float:
    """This process's processor time, which on one thread is the wall time of a machine with nothing else to do."""
    return time.process_time()


def ours(name: str, options: Any) -> dict[str, float]:
    import fewshot.cli

    fewshot.configure_process()
    fewshot.cli.run(["fit", *_fit_options(name, options)])
    seconds = now()
    result = fewshot.evaluate(options.runs / name, {"data.val_episodes": EPISODES}, split="val")
    return {"seconds": seconds, "steps": result["training"]["steps"], "accuracy": result["accuracy"]["mean"]}


def _fit_options(name: str, options: Any) -> list[str]:
    where = ["--run_dir", str(options.runs / name), *(["--data.root", options.root] if options.root else [])]
    precision = ["--trainer.precision", "32-true" if options.float32 else "bf16-mixed"]
    return ["--preset", name, *where, *precision, *RACES[name].options.split(), "--trainer.limit_val_batches", "0"]


def _untrained(name: str, options: Any) -> tuple[Any, Any, int]:
    """The learner, the data and the length of the run that `ours` made."""
    from fewshot.recipes.building import build
    from fewshot.runs.folder import RunFolder

    config = RunFolder(options.runs / name).read_config()
    return build(config["model"]), build(config["data"]), config["trainer"]["max_steps"]


def peer(name: str, own_recipe: bool, options: Any) -> dict[str, float]:
    """It pays for its imports and its steps, and not for loading this package or for validation."""
    race = RACES[name]
    importlib.import_module(race.library)
    started = now()
    import torch

    from scripts.benchmarks import racers

    torch.manual_seed(0)
    learner, data, steps = _untrained(name, options)
    unpaid, due = now() - started, 10.0
    training = (
        getattr(racers, race.own_recipe)(data)
        if own_recipe
        else racers.with_our_recipe(learner, data, steps, not options.float32)
    )
    for step, score in enumerate(training, 1):
        seconds = now() - unpaid
        if seconds >= due if own_recipe else step == steps:
            episodes = (data.episode("val", index) for index in range(EPISODES))
            accuracy = sum((score(e).argmax(1) == e.query_y).float().mean().item() for e in episodes) / EPISODES
            unpaid, due = now() - seconds, min(options.limit, 1.1 * seconds)
            print(f"{seconds:.0f} s, {step} steps: {accuracy:.1%}", file=sys.stderr, flush=True)
            if accuracy >= race.target or seconds >= options.limit:
                break
    return {"seconds": seconds, "steps": step, "accuracy": accuracy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Any of: {', '.join(RACES)}. Default: all.")
    parser.add_argument("--root", help="A folder with omniglot/.")
    parser.add_argument("--limit", type=float, default=3600, help="Seconds after which a peer gives up.")
    parser.add_argument("--float32", action="store_true", help="For a CPU without bfloat16 instructions.")
    parser.add_argument("--runs", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--who", choices=WHO, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - RACES.keys():
        parser.error(f"unknown name(s): {', '.join(sorted(unknown))}")
    if options.who:
        [name] = options.names
        print(json.dumps(ours(name, options) if options.who == "ours" else peer(name, options.who == WHO[2], options)))
        return
    print("| Race | Who | Seconds | Steps | Accuracy (%) | Times ours |\n" + "|---" * 6 + "|")
    for name in options.names or RACES:
        with tempfile.TemporaryDirectory() as runs:
            found: dict[str, Any] = {}
            for who in WHO:
                passed = [word for word in sys.argv[1:] if word not in RACES]
                line = [
                    sys.executable,
                    "-m",
                    "scripts.benchmarks.time_to_accuracy",
                    name,
                    *passed,
                    "--runs",
                    runs,
                    "--who",
                    who,
                ]
                output = subprocess.check_output(line, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
                seconds, steps, accuracy = found[who] = [*json.loads(output.splitlines()[-1]).values()]
                short = "over " if accuracy < RACES[name].target else ""
                ratio = f"{short}{seconds / found['ours'][0]:.1f}"
                print(f"| {name} | {who} | {seconds:.0f} | {steps} | {100 * accuracy:.1f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
