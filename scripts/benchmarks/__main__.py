"""Time whole training steps beside other libraries' loops, in one run, interleaved.

Peers: scripts/install_learn2learn.sh, then pip install --no-deps easyfsl.
"""

import argparse
import json
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fewshot.cli.process import quieten_lightning
from scripts.benchmarks import commands, contenders, extras, protocols
from scripts.benchmarks.contenders import Contender, first_step, gradient_gap, run_ours, run_peer
from scripts.benchmarks.workloads import WORKLOADS

GPU = torch.cuda.is_available()
# In float32, rounding flips a few ReLUs and maxima, which several inner steps amplify.
EXACT = ["--trainer.precision", "64-true"]
FEWER = {"mini-imagenet-maml": "--data.tasks_per_step 1", "mini-imagenet-protonet": "--data.train_ways 3"}


def check_gradients(name: str, root: str | None) -> None:
    learner, data = first_step(name, root, *EXACT, *FEWER.get(name, "").split())
    for peer in WORKLOADS[name].peers:
        if not (gap := gradient_gap(peer, learner, data)) < 1e-6:
            raise SystemExit(f"{name}: the gradient differs from {peer}'s by {gap:.1e}.")


def _field(name: str, saved: str, options: Any) -> dict[str, Contender]:
    start, device = partial(Contender, brief=options.brief), "cuda" if GPU else "cpu"
    field = {"fewshot": start(run_ours, name, options.root)}
    if options.compiled:
        field["fewshot, compiled"] = start(run_ours, name, options.root, "--model.compile", "true")
    if options.bfloat16:
        field["fewshot, bfloat16"] = start(run_ours, name, options.root, "--trainer.precision", "bf16-mixed")
    for peer in WORKLOADS[name].peers[: 1 if options.brief else None]:
        field[peer] = start(run_peer, peer, False, saved, device)
        if not options.brief:
            field[f"{peer}, our allocator setting"] = start(run_peer, peer, True, saved, device)
    return field


def training(name: str, options: Any) -> list[dict[str, Any]]:
    check_gradients(name, options.root)
    learner, data = first_step(name, options.root, "--model.compile", "false")
    with tempfile.NamedTemporaryFile() as saved:
        flops = 0 if options.brief else contenders.step_flops(learner, data)
        data.trainer = learner.trainer = learner.fit_state = None
        torch.save((learner, [data.train_dataloader()[i].episodes for i in range(4)]), saved.name)
        field = _field(name, saved.name, options)
    rates = []
    for _ in range(1 + options.rounds):  # The first round warms up.
        for contender in field.values():
            contender.run(10 if GPU else WORKLOADS[name].steps_per_round)
        rates.append(0 if options.brief else contenders.matrix_flops_per_second())
    rows = []
    for who, contender in field.items():
        contender.stop()
        seconds = contender.seconds[1:]
        low, middle, high = statistics.quantiles(seconds, method="inclusive")
        ratios = [theirs / ours for theirs, ours in zip(seconds, field["fewshot"].seconds[1:], strict=True)]
        row: dict[str, Any] = {"workload": name, "contender": who}
        row["ms a step (quartiles)"] = f"{1e3 * middle:.4g} ({1e3 * low:.4g} to {1e3 * high:.4g})"
        row["times ours"] = f"{statistics.median(ratios):.2f}"
        if not options.brief:
            row |= {"peak MB": round(contender.megabytes), "start-up s": round(contender.start_up, 1)}
            row["of the arithmetic limit"] = f"{flops / middle / statistics.median(rates):.0%}"
        rows.append(row)
    return rows


EXTRAS = {
    "episodes": extras.episodes,
    "testing": extras.testing,
    "memory": extras.memory,
    "predict": commands.predict,
    "commands": commands.commands,
    "table": commands.table,
    "sweep": commands.sweep,
    "families": protocols.families,
    "varying": protocols.varying,
    "heads": protocols.heads,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Any of: {', '.join([*WORKLOADS, *EXTRAS])}. Default: the first six.")
    parser.add_argument("--root", type=os.path.abspath, help="A folder with omniglot/ and mini-imagenet/.")
    parser.add_argument("--run_dir", help="A Mini-ImageNet run, whose features `heads` scores.")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--compiled", action="store_true", help="Also time ours compiled, as a longer run would be.")
    parser.add_argument("--bfloat16", action="store_true", help="Also time ours under bf16-mixed.")
    parser.add_argument("--brief", action="store_true", help="Only times, and only the first peer's, as for a GPU.")
    parser.add_argument("--figure", type=Path, default="memory.png", help="Where `memory` saves its plot.")
    parser.add_argument("--output", type=Path, help="Write the rows to this JSON file.")
    options = parser.parse_args()
    if unknown := set(options.names) - {*WORKLOADS, *EXTRAS}:
        parser.error(f"unknown name(s): {', '.join(sorted(unknown))}")
    quieten_lightning()
    everything = []
    for name in options.names or WORKLOADS:
        rows = EXTRAS[name](options) if name in EXTRAS else training(name, options)
        for row in (rows[0].keys(), *(row.values() for row in rows)):
            print("|", " | ".join(map(str, row)), "|", flush=True)
        everything += rows
    if options.output:
        options.output.write_text(json.dumps(everything, indent=1) + "\n")


if __name__ == "__main__":
    main()
