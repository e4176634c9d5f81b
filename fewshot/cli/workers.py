"""Running many command lines side by side, in processes that each start once and take one line after another."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal, Self

import joblib
import torch

from datamodules import InputError
from fewshot import cli
from fewshot.checks.divergence import DivergedError
from fewshot.runs.outputs import TERMINATED
from fewshot.runs.signals import REQUEUE, UNFINISHED, StopRequest, requeue_slurm_job

Outcome = Literal["done", "diverged", "failed", "stopped"]
_OUTCOME_MARK = "\0"


def attempt(line: list[str]) -> Outcome:
    """Run one command line in this process, and say how it ended."""
    try:
        return "stopped" if cli.run(line) in (UNFINISHED, TERMINATED) else "done"
    except InputError as error:
        print(f"fewshot: error: {error}", file=sys.stderr)
        return "diverged" if isinstance(error, DivergedError) else "failed"
    except Exception:
        traceback.print_exc()
        return "failed"


class Workers:
    """By default, one process for each GPU or else each core. A single one is this process itself.

    Args:
        lines: How many command lines there will be.
        jobs: How many may run at once.
        accelerator: The Trainer's.
    """

    def __init__(self, lines: int, jobs: int | None, accelerator: str) -> None:
        gpus = torch.cuda.device_count() if accelerator != "cpu" else 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        count = min(lines, jobs or gpus or joblib.cpu_count())
        shared = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "utf-8:backslashreplace"}
        shared["OMP_NUM_THREADS"] = str(max(1, min(torch.get_num_threads(), joblib.cpu_count() // max(1, count))))
        own = ({"CUDA_VISIBLE_DEVICES": visible[i % gpus]} if gpus else {} for i in range(count if count > 1 else 0))
        self._environments = [os.environ | shared | more for more in own]
        self._processes = list(map(_start, self._environments))  # At once, so that they load while lines are checked.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        for process in self._processes:
            process.wait()
            process.stdout.close()

    def _stop(self) -> None:
        for process in self._processes:
            with suppress(OSError):
                process.stdin.close()

    def run(self, lines: Mapping[str, list[str]], ended: Callable[[str, Outcome], None]) -> dict[str, Outcome]:
        """Each named line's outcome, of which `ended` hears at once. After a signal, those left are `stopped`."""
        outcomes: dict[str, Outcome] = dict.fromkeys(lines, "stopped")
        if not self._processes:
            for name, line in lines.items():
                print(f"[{name}]", flush=True)
                outcomes[name] = attempt(line)
                ended(name, outcomes[name])
                if outcomes[name] == "stopped":
                    break
            return outcomes
        waiting, lock, stop = iter(lines), threading.Lock(), StopRequest(self._stop)

        def serve(slot: int) -> None:
            while True:
                with lock:
                    if stop.received or (name := next(waiting, None)) is None:
                        return
                if (outcome := _relay(self._processes[slot], name, lines[name])) is None and not stop.received:
                    print(f"[{name}] Its process was killed. If memory ran out, lower --jobs.", file=sys.stderr)
                    outcome, self._processes[slot] = "failed", _start(self._environments[slot])
                outcomes[name] = outcome or "stopped"
                ended(name, outcomes[name])

        with stop.listening(signal.SIGTERM, signal.SIGINT, REQUEUE), ThreadPoolExecutor(len(self._processes)) as pool:
            list(pool.map(serve, range(len(self._processes))))
        if REQUEUE in stop.received:
            requeue_slurm_job()
        return outcomes


def _start(environment: Mapping[str, str]) -> Any:
    """In a session of its own, so that Ctrl-C reaches it only as the end of its input."""
    line = [sys.executable, "-P", "-u", "-c", "import fewshot.cli.workers as w; w.work()"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(line, env=environment, start_new_session=True, encoding="utf-8", errors="replace", **pipes)


def _relay(process: Any, name: str, line: list[str]) -> Outcome | None:
    """Hand a process a line, and pass on what it prints. `None` if the process ends first."""
    with suppress(OSError, ValueError):  # Its input is closed.
        print(json.dumps(line), file=process.stdin, flush=True)
    for printed in process.stdout:
        text, _, outcome = printed.rstrip().partition(_OUTCOME_MARK)
        if text:
            print(f"[{name}] {text}\n", end="", flush=True)
        if outcome:
            return outcome
    return None


def work() -> None:
    """Run each line that comes in. The end of the input, which the parent's death brings too, stops the one in hand."""
    lines: queue.Queue[list[str]] = queue.Queue()

    def read() -> None:
        # Not sys.stdin, whose lock a forked loader process would wait for.
        for text in open(os.dup(0), encoding="utf-8"):  # noqa: SIM115
            lines.put(json.loads(text))
        lines.put([])
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=read, daemon=True).start()
    cli.load("fit")
    while line := lines.get():
        print(f"{_OUTCOME_MARK}{attempt(line)}")
