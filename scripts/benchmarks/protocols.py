"""Benchmarks of each family of methods, of episodes that vary in shape, and of transductive heads."""

import statistics
import time
import timeit
from typing import Any
from unittest import mock

import lightning
import numpy as np
import torch

import datamodules
import fewshot
from datamodules.storage.items import ArrayItems
from scripts.benchmarks.contenders import Contender, run_ours

Rows = list[dict[str, Any]]
EPISODES = 1000
FAMILIES = [f"sinusoid-{method}" for method in ("fomaml", "metasgd", "reptile", "lstm", "ridge", "incontext")]
FAMILIES += ["subspace-logistic", "subspace-matching", "navigation-maml", "bandit-rl2"]
# EasyFSL scores one episode at a time, so a part of them is timed, and scaled.
_PEERS_SHARE = 20


def varying(options: Any) -> Rows:
    """Steps of 5 to 19 ways and 1 to 9 shots, against 12 ways of 5, which is as many images on average."""
    rows = []
    for name, head in (("omniglot-protonet", ""), ("omniglot-maml", "--model.any_ways true")):
        shared = f"{head} --data.tasks_per_step 4 --data.train_queries 2 --model.normalisation running"
        fixed, mixed = (
            Contender(
                run_ours, name, options.root, *f"{shared} --data.train_ways {ways} --data.train_shots {shots}".split()
            )
            for ways, shots in (("12", "5"), ("[5,19]", "[1,9]"))
        )
        for _ in range(1 + options.rounds):  # The first round warms up.
            fixed.run(25)
            mixed.run(25)
        fixed.stop()
        mixed.stop()
        a, b = (statistics.mean(each.seconds[1:]) for each in (fixed, mixed))
        rows.append(
            {"preset": name, "fixed, ms": round(1e3 * a), "varying, ms": round(1e3 * b), "ratio": f"{b / a:.2f}"}
        )
    return rows


def families(options: Any) -> Rows:
    """A step of one preset of each family, beside the same method as a plain loop over tasks."""
    rows, plain = [], "--model.tasks_per_chunk 1"
    for name in FAMILIES:
        loop = plain + " --model.compile false" * (not name.startswith(("navigation", "bandit")))
        field = [Contender(run_ours, name, options.root, *words.split(), brief=True) for words in ("", loop)]
        for _ in range(1 + options.rounds):  # The first round warms up.
            for contender in field:
                contender.run(max(2, 2 * int(0.2 / (contender.seconds or [1])[-1])))
        for contender in field:
            contender.stop()
        ours, theirs = (statistics.median(each.seconds[1:]) for each in field)
        rows.append(
            {
                "preset": name,
                "ms": f"{1e3 * ours:.3g}",
                "in a plain loop": f"{1e3 * theirs:.3g}",
                "ratio": f"{theirs / ours:.1f}",
            }
        )
    return rows


class _Features(datamodules.EpisodicDataModule):
    """Mini-ImageNet's validation classes, 100 images of each, as a run's network embeds them."""

    def __init__(self, run: str, root: str | None) -> None:
        super().__init__(test_episodes=EPISODES)
        tasks: Any = datamodules.MiniImageNet(root).tasks("val")
        embed: Any = fewshot.load(run).shared_embedding()
        with torch.no_grad():
            features = torch.cat([embed(tasks.items.gather(rows[:100])) for rows in tasks.classes.values()])
        self.features, self.labels = torch.nn.functional.normalize(features), np.arange(len(features)) // 100

    def load(self, split: datamodules.Split) -> datamodules.ClassTasks:
        classes = {str(label): np.flatnonzero(self.labels == label) for label in np.unique(self.labels)}
        return datamodules.ClassTasks(ArrayItems(self.features), classes, "")


def heads(options: Any) -> Rows:
    """Each library's own evaluation of 5-way 1-shot episodes of ready-made features, with the same numbers of steps."""
    from easyfsl import methods
    from easyfsl.datasets import FeaturesDataset
    from easyfsl.samplers import TaskSampler
    from easyfsl.utils import evaluate

    if not options.run_dir:
        raise SystemExit("`heads` needs the --run_dir of a Mini-ImageNet run, such as SimpleShot's.")
    fewshot.configure_process()
    data, rows = _Features(options.run_dir, options.root), []
    dataset = FeaturesDataset(data.labels.tolist(), data.features, list(map(str, np.unique(data.labels))))
    # It passes an argument that torch's sampler no longer takes.
    with mock.patch.object(torch.utils.data.Sampler, "__init__", return_value=None):
        sampler = TaskSampler(dataset, 5, 1, 15, EPISODES // _PEERS_SHARE)
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)
    pairs = {
        fewshot.BDCSPN: methods.BDCSPN(),
        fewshot.LaplacianShot: methods.LaplacianShot(),
        fewshot.TIM: methods.TIM(fine_tuning_steps=15),
        fewshot.PTMAP: methods.PTMAP(),
    }
    for cls, peer in pairs.items():
        trainer = lightning.Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
        learner = cls(torch.nn.Identity(), centre=False)
        works = lambda: trainer.test(learner, data, verbose=False), lambda: evaluate(peer, loader, "cpu", False)  # noqa: B023
        ours, theirs = (timeit.timeit(work, timer=time.process_time, number=1) for work in works)
        theirs *= _PEERS_SHARE
        rows.append(
            {
                "head": cls.__name__,
                "ours, s": f"{ours:.2f}",
                "EasyFSL's": f"{theirs:.2f}",
                "ratio": f"{theirs / ours:.1f}",
            }
        )
    return rows
