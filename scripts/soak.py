"""Kill a run at random moments, some in mid-save, and check its final weights. Or watch a long run's memory."""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from same_weights import largest_difference

import fewshot.cli

FIT = (
    "fit --preset sinusoid-reptile --model.inner_optimizer adam --model.compile false --data.val_episodes 5 "
    "--model.eval_inner_steps 2 --trainer.val_check_interval 100 --checkpoint_seconds 0.1"
)


def command(line: str) -> None:
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    sys.argv = ["fewshot", *line.split(), "--trainer.enable_progress_bar", "false"]
    fewshot.cli.main()


def start(line: str) -> multiprocessing.process.BaseProcess:
    """Forked from a server that has done the imports, which would otherwise take most of the time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fewshot.cli.fit", "fewshot.figures", "torch.utils.tensorboard"])
    process = context.Process(target=command, args=(line,))
    process.start()
    return process


def wait_for(condition: Callable[[], object], process: multiprocessing.process.BaseProcess) -> None:
    while not condition():
        if not process.is_alive():
            sys.exit(f"The run ended, with status {process.exitcode}, before all of the kills.")
        time.sleep(0.0002)


def kills(folder: Path, count: int) -> None:
    fit, chance, in_saves = f"{FIT} --trainer.max_steps {40 * count} --run_dir {folder}", random.Random(0), 0
    checkpoints = folder / "cut" / "checkpoints"

    def saved() -> int:
        return (checkpoints / "last.ckpt").stat().st_mtime_ns if (checkpoints / "last.ckpt").exists() else 0

    for number in range(count):
        before, process = saved(), start(f"{fit}/cut")
        if number % 10 == 9:
            time.sleep(chance.uniform(0, 0.5))  # While it starts and loads.
        else:
            wait_for(lambda: saved() != before, process)  # noqa: B023
            time.sleep(chance.uniform(0, 0.2))
        partial = f".*.{process.pid}.partial"
        if number % 3 == 0:
            wait_for(lambda: any(checkpoints.glob(partial)), process)  # noqa: B023
        process.kill()
        process.join()
        in_saves += any(checkpoints.glob(partial))
    for name in ("cut", "whole"):
        start(f"{fit}/{name}").join()
    difference = largest_difference(folder / "cut", folder / "whole")
    print(f"{count} kills, {in_saves} of them during a save. Largest difference in the weights: {difference:g}")
    sys.exit(difference != 0)


def memory(folder: Path, steps: int) -> None:
    process = start(f"fit --preset sinusoid-maml --trainer.max_steps {steps} --run_dir {folder}")
    wait_for((folder / "checkpoints" / "best.ckpt").exists, process)
    watched, sizes = psutil.Process(process.pid), []
    while process.is_alive():
        sizes.append(watched.memory_info().rss / 2**20)
        process.join(1)
    tenths = [max(sizes[len(sizes) * i // 10 : len(sizes) * (i + 1) // 10 + 1]) for i in range(10)]
    print(
        "Resident MB in each tenth of the run, from the first validation:",
        *(f"{size:.0f}" for size in tenths),
    )
    sys.exit(process.exitcode or tenths[-1] > 1.05 * tenths[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["kills", "memory"])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        kills(Path(work), options.kills) if options.check == "kills" else memory(Path(work), options.steps)
