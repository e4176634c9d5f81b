"""Benchmarks other than a training step: drawing episodes, testing, and memory."""

import statistics
import tempfile
import timeit
from pathlib import Path
from typing import Any

import lightning
import torch
from matplotlib.figure import Figure

import datamodules
import fewshot
import fewshot.cli
from fewshot import keep_freed_memory
from scripts.benchmarks.contenders import Contender, first_step, run_ours, run_peer

Rows = list[dict[str, Any]]


def episodes(options: Any) -> Rows:
    """5-way 1-shot with 1 query, 32 to a step. learn2learn gets the decoded images in memory too."""
    import learn2learn

    data = datamodules.Omniglot(options.root, queries=1, tasks_per_step=32)
    loader, tasks = data.train_dataloader(), data.tasks("train")
    assert isinstance(tasks, datamodules.ClassTasks)
    pairs = [(x, label) for label, rows in enumerate(tasks.classes.values()) for x in tasks.items.gather(rows)]
    meta, steps = (
        learn2learn.data.MetaDataset(torch.utils.data.Subset(pairs, range(len(pairs)))),
        learn2learn.data.transforms,
    )  # type: ignore[arg-type]
    transforms = [
        steps.FusedNWaysKShots(meta, 5, 2),
        steps.LoadData(meta),
        steps.RemapLabels(meta),
        steps.ConsecutiveLabels(meta),
    ]
    taskset, numbers = learn2learn.data.TaskDataset(meta, transforms), iter(range(10**6))
    draws = {
        "fewshot": (lambda: loader[next(numbers)], 32),
        "learn2learn, decoded in memory": (taskset.sample, 1),
    }
    with tempfile.TemporaryDirectory() as folder:
        draws["learn2learn, its own Omniglot task set"] = (
            _stock_omniglot(options.root, Path(folder)).sample,
            1,
        )
        times = [
            {who: timeit.timeit(f, number=50) / 50 / n for who, (f, n) in draws.items()} for _ in range(options.rounds)
        ]
    medians = {who: statistics.median(each[who] for each in times) for who in draws}
    return [
        {"contender": who, "µs an episode": round(1e6 * s, 1), "times ours": round(s / medians["fewshot"], 1)}
        for who, s in medians.items()
    ]


def _stock_omniglot(root: str, folder: Path) -> Any:
    from unittest import mock
    from zipfile import ZipFile

    import learn2learn
    import torchvision

    for archive in Path(root).glob("**/images_*.zip"):
        ZipFile(archive).extractall(folder / "omniglot-py")
    # The files are in place, so torchvision must neither check its own archives nor fetch them.
    with mock.patch.object(torchvision.datasets.Omniglot, "_check_integrity", return_value=True):
        return learn2learn.vision.benchmarks.get_tasksets("omniglot", 5, 2, 5, 2, root=str(folder)).train


def testing(options: Any) -> Rows:
    """10,000 Mini-ImageNet episodes. Embedding anew is linear in episodes, so 100 are timed and scaled."""
    keep_freed_memory()
    learner = fewshot.ProtoNet(fewshot.Conv4((3, 84, 84)))

    def timed(count: int) -> float:
        data = datamodules.MiniImageNet(options.root, test_episodes=count)
        data.setup("test")
        trainer = lightning.Trainer(logger=False, enable_progress_bar=False, devices=1)
        return timeit.timeit(lambda: trainer.test(learner, data, verbose=False), number=1)

    seconds = {"each image once": timed(10_000)}
    learner.shared_embedding = lambda: None  # type: ignore[method-assign]
    learner.check = lambda *_: None  # type: ignore[method-assign]
    few, more = timed(8), timed(108)
    seconds["every episode anew"] = few + (more - few) / 100 * 9992
    return [
        {"embedding": who, "seconds": round(s, 1), "ratio": round(s / min(seconds.values()), 1)}
        for who, s in seconds.items()
    ]


def memory(options: Any) -> Rows:
    """Second-order MAML on Mini-ImageNet: peak memory against inner steps, and against tasks."""
    name, rows = "mini-imagenet-maml", []
    for steps, tasks in ((5, 1), (20, 1), (50, 1), (5, 10)):
        extra = f"--model.inner_steps {steps} --data.tasks_per_step {tasks}".split()
        learner, data = first_step(name, options.root, "--data.tasks_per_step", "1", "--model.compile", "false")
        learner.inner_steps, learner.trainer, learner.fit_state = steps, None, None
        row: dict[str, Any] = {"inner steps": steps, "tasks": tasks}
        with tempfile.NamedTemporaryFile() as saved:
            torch.save((learner, [data.train_dataloader()[0].episodes]), saved.name)
            field = {"fewshot": (run_ours, name, options.root, *extra)}
            if tasks == 1:
                field["learn2learn"] = (run_peer, "learn2learn", False, saved.name, "cpu")
            for who, arguments in field.items():
                contender = Contender(*arguments)
                contender.run(2)
                contender.stop()
                row |= {f"{who} MB": round(contender.megabytes), f"{who} s": round(contender.seconds[0], 2)}
        rows.append(row)
    figure = Figure(figsize=(5.5, 3.2), layout="constrained")
    axes = figure.subplots()
    for who in ("fewshot", "learn2learn"):
        axes.plot([r["inner steps"] for r in rows[:3]], [r[f"{who} MB"] for r in rows[:3]], marker="o", label=who)
    axes.set(xlabel="inner steps", ylabel="peak resident memory (MB)", ylim=0)
    axes.legend(frameon=False)
    figure.savefig(options.figure, dpi=90)
    return rows
