"""Requests to stop, noted by a handler and acted on between steps."""

import os
import signal
import subprocess
from types import FrameType

# EX_TEMPFAIL of sysexits.h: the run is unfinished, and the same command continues it.
UNFINISHED = 75
# SLURM's warning before a time limit or pre-emption. Windows has no such signal.
REQUEUE: int = getattr(signal, "SIGUSR1", signal.SIGTERM)


class Interrupted(Exception):
    """Training stopped on a signal, after saving."""


class StopRequest:
    """A handler must not save: it may run in mid-step, while a task's weights stand in for the real ones."""

    def __init__(self) -> None:
        self.received: set[int] = set()

    def listen(self, *signals: int) -> None:
        for number in signals:
            signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received.add(number)


def requeue_slurm_job() -> None:
    """Ask SLURM to run this job again, if there is one."""
    if job := os.environ.get("SLURM_JOB_ID"):
        # The last task of an array has the array's own id, which alone would name all of its tasks.
        if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
            job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        subprocess.run(["scontrol", "requeue", job], check=False)
