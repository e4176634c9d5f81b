"""Timing one contender from the start of its process to a validation accuracy."""

import json
import time
from collections.abc import Iterator
from typing import Any

import psutil

from benchmarks.racers import Scorer

EPISODES = 200


def _clocks() -> tuple[float, float]:
    return time.time() - psutil.Process().create_time(), time.process_time()


def say(steps: int, accuracy: float, unpaid: tuple[float, float] = (0.0, 0.0)) -> None:
    """One line for the parent: the wall and processor seconds so far, less those of `unpaid`."""
    wall, processor = (spent - free for spent, free in zip(_clocks(), unpaid, strict=True))
    print(json.dumps({"steps": steps, "accuracy": accuracy, "wall": wall, "processor": processor}), flush=True)


def run_peer(training: Iterator[Scorer], data: Any, target: float, limit: float) -> None:
    """Validate whenever the time has grown by a tenth, which costs the peer nothing, until it arrives or gives up."""
    unpaid, due = (0.0, 0.0), 20.0
    for step, score in enumerate(training, 1):
        before = _clocks()
        if (spent := before[1] - unpaid[1]) < due:
            continue
        episodes = (data.episode("val", index) for index in range(EPISODES))
        accuracy = sum((score(e).argmax(1) == e.query_y).float().mean().item() for e in episodes) / EPISODES
        unpaid = tuple(free + now - then for free, now, then in zip(unpaid, _clocks(), before, strict=True))
        say(step, accuracy, unpaid)
        if accuracy >= target or spent >= limit:
            return
        due = min(limit, max(1.1 * spent, spent + 10))
