"""Requests to stop, noted by a handler and acted on between steps."""

import os
import signal
import subprocess
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

import torch
from lightning import Trainer

from fewshot.compat.loops import skip_sigterm_broadcast
from fewshot.training.reporting import sum_over_processes

_SECONDS_BETWEEN_VOTES = 1.0
# EX_TEMPFAIL of sysexits.h: the run is unfinished, and the same command continues it.
UNFINISHED = 75
# SLURM's warning before a time limit or pre-emption. Windows has no such signal.
REQUEUE: int = getattr(signal, "SIGUSR1", signal.SIGTERM)


class Interrupted(Exception):
    """Training stopped on a signal, after saving."""


class StopRequest:
    """The signals received. A handler only notes one, since it may run while a task's weights are swapped in."""

    def __init__(self, on_signal: Callable[[], None] = lambda: None) -> None:
        self.received: set[int] = set()
        self._on_signal = on_signal

    def listen(self, *signals: int) -> None:
        """Only the main thread can."""
        for number in signals if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, self._note)

    @contextmanager
    def listening(self, *signals: int) -> Iterator[None]:
        before = {number: signal.getsignal(number) for number in signals}
        self.listen(*signals)
        try:
            yield
        finally:
            for number, handler in before.items():
                if signal.getsignal(number) != handler:
                    signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received.add(number)
        self._on_signal()


def requeue_slurm_job() -> None:
    """Ask SLURM to run this job again, if there is one."""
    if job := os.environ.get("SLURM_JOB_ID"):
        # The last task of an array has the array's own id, which alone would name all of its tasks.
        if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
            job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        try:
            subprocess.run(["scontrol", "requeue", job], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            warnings.warn(f"The run is saved, but the job was not requeued ({error}). Submit it again.", stacklevel=1)


class StopSync:
    """Has all processes agree on stopping and saving. A vote makes each wait, so they vote about once a second."""

    def __init__(self, trainer: Trainer) -> None:
        self._first = self._last = self._next = trainer.global_step
        self._last_at = time.monotonic()
        skip_sigterm_broadcast(trainer)

    def any_process(self, trainer: Trainer, flags: Sequence[bool]) -> Sequence[bool]:
        """Whether each flag is raised anywhere. Between votes, none is."""
        if trainer.world_size == 1:
            return flags
        if (step := trainer.global_step) < self._next:
            return [False] * len(flags)
        pace = (time.monotonic() - self._last_at) / max(1, step - self._last)
        votes = {"votes": torch.tensor([*flags, pace], dtype=torch.float32, device=trainer.strategy.root_device)}
        *counts, paces = sum_over_processes(trainer, votes)["votes"].tolist()
        # The first steps say little about the pace.
        between = min(int(_SECONDS_BETWEEN_VOTES * trainer.world_size / max(paces, 1e-9)), (step - self._first) // 4)
        self._last, self._next, self._last_at = step, step + between, time.monotonic()
        return [count > 0 for count in counts]
