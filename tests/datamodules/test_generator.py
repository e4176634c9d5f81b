"""Tasks from a function of the user's own."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from datamodules import InputError, TaskGenerator


class Lines(TaskGenerator):
    def generate(self, rng, count):
        x = rng.uniform(1, 2, (count, 1))
        return x, rng.normal() * x


class Blobs(TaskGenerator):
    def generate(self, rng, count):
        return rng.normal(size=2) + 1e-3 * rng.normal(size=(count, 2))


def test_an_episode_is_one_task_and_follows_from_its_split_and_index():
    x, y, queries, targets = episode = Lines(shots=3, queries=4).episode("val", 2)
    assert (len(x), len(queries)) == (3, 4)
    assert_close(torch.cat([y / x, targets / queries]), (y / x)[:1].expand(7, 1))
    assert_close(episode, Lines(shots=3, queries=4).episode("val", 2), rtol=0, atol=0)
    slopes = {
        (e.support_y / e.support_x)[0].item()
        for s in ("train", "val", "test")
        for e in (Lines().episode(s, i) for i in range(5))
    }
    assert len(slopes) == 15


def test_a_sorted_grid_is_split_at_random():
    grid = type("Grid", (TaskGenerator,), {"generate": lambda self, rng, n: (np.arange(n * 1.0)[::-1, None],) * 2})
    x, _, queries, _ = grid(shots=10, queries=10).episode("train", 0)
    assert x.min() < queries.max() and queries.min() < x.max()


def test_with_ways_each_call_is_a_class():
    x, y, queries, targets = Blobs(ways=4, shots=2, queries=3).episode("train", 0)
    assert y.bincount().tolist() == [2] * 4 and targets.bincount().tolist() == [3] * 4
    assert y[torch.cdist(queries, x).argmin(1)].tolist() == targets.tolist() != sorted(targets.tolist())


@pytest.mark.parametrize(
    ("generate", "message"),
    [
        (lambda rng, n: (np.random.default_rng().random((n, 1)), np.ones((n, 1))), "rng"),
        (lambda rng, n: (rng.random(n), rng.random(n)), "a row for each example"),
        (lambda rng, n: rng.random((n, 1)), "a pair"),
    ],
)
def test_a_generator_that_cannot_be_repeated_or_has_another_shape_is_refused(generate, message):
    with pytest.raises(InputError, match=message):
        type("Own", (TaskGenerator,), {"generate": staticmethod(generate)})().tasks("train").fingerprint  # noqa: B018
