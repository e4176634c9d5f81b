"""Each contender trains in a process of its own, and runs a round of steps whenever it is asked."""

import multiprocessing
import os
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from torch.utils.flop_counter import FlopCounterMode

import fewshot.cli
from fewshot.cli.process import configure_process, keep_freed_memory, quieten_lightning
from fewshot.cli.repeats import keep_last
from scripts.benchmarks.peers import PEERS, stock_network
from scripts.benchmarks.workloads import fit_options

_rounds: Any = None


def peak_megabytes() -> float:
    """This process's peak resident memory, the mapped data set's touched pages included."""
    return peak_of(os.getpid())


def peak_of(process: int) -> float:
    """From Linux's own count, because `getrusage` includes the parent's memory at the fork."""
    return int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


class _Rounds:
    """Call `tick` after each step. The first step is start-up, and the parent then asks for rounds."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe, self.left, self.steps, self.started = pipe, 1, 1, time.perf_counter()

    def tick(self) -> None:
        self.left -= 1
        if not self.left:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self.pipe.send(((time.perf_counter() - self.started) / self.steps, peak_megabytes()))
            self.left = self.steps = self.pipe.recv()
            if not self.steps:
                sys.exit()
            self.started = time.perf_counter()


class Tick(Callback):
    def on_train_batch_end(self, *_: Any) -> None:
        _rounds.tick()


class Capture(Callback):
    """Takes the learner, its data and the first step's gradient out of a real `fewshot fit`."""

    class Done(Exception):
        pass

    def on_before_optimizer_step(self, trainer: Trainer, learner: Any, optimizer: Any) -> None:
        raise self.Done(learner, trainer.datamodule)  # type: ignore[attr-defined]


def _fit(name: str, root: str | None, callback: str, *extra: str) -> None:
    quieten_lightning()  # Again, because importing a peer can undo it.
    with tempfile.TemporaryDirectory() as folder:
        quiet = ["--trainer.callbacks+", f"{__name__}.{callback}", "--run_dir", folder]
        fewshot.cli.run(keep_last(["fit", *fit_options(name, root), *quiet, *extra]))


def first_step(name: str, root: str | None, *extra: str) -> tuple[Any, Any]:
    """The workload's learner, with the first step's gradient in place and not yet applied, and its data."""
    try:
        _fit(name, root, "Capture", "--trainer.enable_progress_bar", "false", *extra)
    except Capture.Done as done:
        return done.args[0], done.args[1]
    raise AssertionError("The run took no step.")


def gradient_gap(peer: str, learner: Any, data: Any) -> float:
    """The relative distance between our gradient and the peer's, on the same episodes."""
    network = stock_network(learner.network)
    network.zero_grad()
    PEERS[peer](network, learner)(data.train_dataloader()[0].episodes.to(learner.device, learner.dtype))
    ours, theirs = (torch.cat([w.grad.flatten() for w in n.parameters()]) for n in (learner.network, network))
    return ((ours - theirs).norm() / theirs.norm()).item()


def step_flops(learner: Any, data: Any) -> float:
    """The convolutions and matrix products of one step, counted on one task."""
    with FlopCounterMode(display=False) as counter:
        learner.meta_loss(data.episode("train", 0).to(*learner.placement)).loss.backward()
    return counter.get_total_flops() * data.tasks_per_step


def matrix_flops_per_second() -> float:
    """The arithmetic limit: the better of a large float32 matrix product and a large convolution."""
    matrix, filters = torch.rand(1024, 1024), torch.rand(128, 128, 3, 3)
    images = torch.rand(8, 128, 32, 32).to(memory_format=torch.channels_last)
    kernels = {
        2 * 1024**3: lambda: matrix @ matrix,
        2 * 8 * 32**2 * filters.numel(): lambda: torch.conv2d(images, filters, padding=1),
    }
    return max(flops / min(timeit.repeat(kernel, number=1, repeat=3)) for flops, kernel in kernels.items())


def run_ours(pipe: Connection, name: str, root: str | None, *extra: str) -> None:
    global _rounds
    _rounds = _Rounds(pipe)
    sys.stderr = tempfile.TemporaryFile("w")  # noqa: SIM115  (the progress bar is timed, but not shown)
    configure_process()
    _fit(name, root, "Tick", *extra)


def _whole(step: Callable[[Any], Any], episodes: Any) -> None:
    step(episodes)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def run_peer(pipe: Connection, peer: str, tuned: bool, saved: str, device: str) -> None:
    """Peers get their episodes ready-made, and neither log nor save."""
    rounds = _Rounds(pipe)
    sys.stderr = tempfile.TemporaryFile("w")  # noqa: SIM115
    if tuned:
        keep_freed_memory()
    learner, batches = torch.load(saved, map_location=device, weights_only=False)
    trials, second_order = [], getattr(learner, "second_order", False)
    # A first-order peer gets whichever memory layout is faster for it. Second order is slower channels-last.
    for layout in (torch.contiguous_format, torch.channels_last)[: 1 if second_order else 2]:
        network = stock_network(learner.network).to(memory_format=layout)
        step = PEERS[peer](network, learner)
        seconds = 0.0 if second_order else min(timeit.repeat(partial(_whole, step, batches[0]), number=1, repeat=2))
        trials.append((seconds, network, step))
    _, network, step = min(trials, key=lambda trial: trial[0])
    optimizer = learner.outer_loop.build(list(network.parameters()), learner.lr)
    while True:
        for episodes in batches:
            optimizer.zero_grad()
            step(episodes)
            optimizer.step()
            rounds.tick()


class Contender:
    """A `brief` one shares its imports with the others, so its start-up and its memory mean nothing."""

    def __init__(self, target: Callable[..., None], *arguments: Any, brief: bool = False) -> None:
        context: Any = multiprocessing.get_context("forkserver" if brief else "spawn")
        context.set_forkserver_preload(["fewshot.cli.fit", "learn2learn"])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=target, args=(theirs, *arguments))
        started = time.perf_counter()
        self.process.start()
        theirs.close()
        _, self.megabytes = self.pipe.recv()
        self.start_up = time.perf_counter() - started
        self.seconds: list[float] = []

    def run(self, steps: int) -> None:
        self.pipe.send(steps)
        seconds, self.megabytes = self.pipe.recv()
        self.seconds.append(seconds)

    def stop(self) -> None:
        self.pipe.send(0)
        self.process.join()
