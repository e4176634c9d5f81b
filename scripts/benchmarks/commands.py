"""Whole commands, each beside a plain script that does the same, or beside the imports that it cannot avoid."""

import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

import datamodules
from scripts.benchmarks.contenders import peak_of

Rows = list[dict[str, Any]]
FEWSHOT = [sys.executable, "-m", "fewshot"]
STOCK_TIMM = """
import sys, timm, torch
from pathlib import Path
from PIL import Image
model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, num_classes=0, img_size=224).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"input_size": 224})
paths = [path for folder in sys.argv[1:] for path in sorted(Path(folder).rglob("*.jpg"))]
with torch.inference_mode():
    for start in range(0, len(paths), 16):
        model(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths[start : start + 16]]))
"""
OWN_NETWORK = """
from torch import nn
def network():
    return nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
"""
STOCK_TRAINER = """
import sys, lightning, datamodules, fewshot, own
fewshot.configure_process()
quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
trainer = lightning.Trainer(max_steps=int(sys.argv[1]), limit_val_batches=0, gradient_clip_val=10, **quiet)
trainer.fit(fewshot.MAML(own.network()), datamodules.Sinusoid(tasks_per_step=25, shots=10, queries=10))
"""


def python(code: str, *arguments: object) -> list[str]:
    return [sys.executable, "-c", code, *map(str, arguments)]


def fewshot(line: str) -> list[str]:
    return [*FEWSHOT, *line.split()]


def _measure(command: list[str], folder: Path) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    started, peak = time.perf_counter(), 0.0
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(OSError, IndexError):
                peak = peak_of(process.pid)
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read().decode())
    return time.perf_counter() - started, peak


def _race(jobs: Callable[[Path, Any], Iterator[tuple[str, Any, str, list[str]]]]) -> Callable[[Any], Rows]:
    """`jobs` gives a name, our command or a function from the round to it, and the baseline's name and command."""

    def rows(options: Any) -> Rows:
        found = []
        with tempfile.TemporaryDirectory() as work:
            for name, ours, against, theirs in jobs(folder := Path(work), options):
                pairs = ((ours(n) if callable(ours) else ours, theirs) for n in range(options.rounds))
                rounds = [[_measure(command, folder) for command in pair] for pair in pairs]
                (a, peak), (b, _) = np.median(rounds, 0)
                cells = f"{a:.1f}", round(peak), against, f"{b:.1f}"
                found.append({"job": name} | dict(zip(("ours, s", "peak MB", "against", "its s"), cells, strict=True)))
        return found

    return rows


@_race
def predict(folder: Path, options: Any) -> Iterator[Any]:
    """500×375 JPEGs, of which five are the support set."""
    episode = datamodules.MiniImageNet(options.root).episode("val", 0)
    for name, count, images in (
        ("support", 5, episode.support_x),
        ("5", 5, episode.query_x),
        ("400", 400, episode.query_x),
    ):
        for i in range(count):
            (path := folder / name / str(i % 5) / f"{i}.jpg").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * images[i % len(images)]).byte().permute(1, 2, 0).numpy()).resize((500, 375)).save(
                path
            )
    line = "predict --support support --output out.csv --query"
    yield "`predict`, 10 images", fewshot(f"{line} 5"), "Importing torch and timm", python("import torch, timm")
    stock = "timm's forward pass alone", python(STOCK_TIMM, "support", 400)
    yield "`predict`, 405 images", fewshot(f"{line} 400"), *stock
    yield "The same with `--bfloat16`", fewshot(f"{line} 400 --bfloat16"), *stock
    yield (
        "`export` to `.pt2`",
        fewshot("export --support support --output a.pt2"),
        "Importing torch and timm",
        python("import torch, timm"),
    )


@_race
def commands(folder: Path, options: Any) -> Iterator[Any]:
    imports = "Importing Lightning", python("import lightning")
    first = "--trainer.max_steps 1 --trainer.limit_val_batches 0"
    for preset in ("sinusoid-maml", "omniglot-protonet", "navigation-maml"):
        root = f"--data.root {options.root}" * (bool(options.root) and preset.startswith("omniglot"))
        line = f"fit --preset {preset} {root} {first} --run_dir {preset}"
        yield f"`fit`, one step of `{preset}`", lambda n, line=line: fewshot(f"{line}{n}"), *imports
    yield "`test`, 1,000 sinusoid episodes", fewshot("test --run_dir sinusoid-maml0"), *imports
    yield "`compare`", fewshot("compare sinusoid-maml0"), *imports
    (folder / "own.py").write_text(OWN_NETWORK)
    sizes = "--data.tasks_per_step 25 --data.shots 10 --data.train_queries 10"
    sizes += " --model.inner_steps 1 --trainer.limit_val_batches 0"
    own = (
        f"fit --preset sinusoid-maml --model.network own.network {sizes} --model.compile false --trainer.max_steps 2000"
    )
    name, against = "`fit`, 2,000 steps of your own network", "The same under a stock Trainer"
    yield name, lambda n: fewshot(f"{own} --run_dir own{n}"), against, python(STOCK_TRAINER, 2000)


def table(options: Any) -> Rows:
    """200,000 rows of 100 numbers: the reader alone, and all that `Table` does before a first episode."""
    from datamodules.tables.files import read_table
    from datamodules.tables.format import TableFormat

    chance = np.random.default_rng(0)
    frame = pd.DataFrame(chance.normal(size=(200_000, 100)).round(4)).assign(kind=chance.integers(100, size=200_000))
    with tempfile.TemporaryDirectory() as work:
        frame.to_csv(path := Path(work, "table.csv"), index=False)
        jobs = {
            "pandas.read_csv": lambda: pd.read_csv(path),
            "Reading": lambda: TableFormat(list(map(str, range(100)))).encoded(read_table(path, ["kind"])),
            "Reading, checking and scaling": lambda: datamodules.Table(path, label="kind").setup("fit"),
        }
        rounds = [[timeit.timeit(job, number=1) for job in jobs.values()] for _ in range(options.rounds)]
    return [
        {"job": name, "s": f"{statistics.median(x):.2f}"}
        for name, x in zip(jobs, zip(*rounds, strict=True), strict=True)
    ]


@_race
def sweep(folder: Path, options: Any) -> Iterator[Any]:
    """Six seeds from one command, beside six commands in a row."""
    fit, seeds = "fit --preset sinusoid-maml", range(6)
    together = fewshot(f"{fit} --run_dir sweep" + "".join(f" --seed_everything {seed}" for seed in seeds))
    apart = [shlex.join(fewshot(f"{fit} --seed_everything {seed} --run_dir sweep/{seed}")) for seed in seeds]
    ours, theirs = (["sh", "-c", " && ".join(["rm -rf sweep", *lines])] for lines in ([shlex.join(together)], apart))
    yield "`fit`, six seeds of `sinusoid-maml`", ours, "Six commands", theirs
