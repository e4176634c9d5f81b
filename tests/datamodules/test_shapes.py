"""Episodes whose ways, shots and queries vary."""

import numpy as np
import pytest
import scipy.stats
import torch
from torch.testing import assert_close

import datamodules
from datamodules import InputError
from datamodules.storage.items import ArrayItems


class Numbered(datamodules.EpisodicDataModule):
    """An input is its class and its own number."""

    def __init__(self, sizes=(200,) * 30, **kwargs):
        super().__init__(**kwargs)
        self.sizes = np.array(sizes)

    def load(self, split):
        labels = np.repeat(np.arange(len(self.sizes)), self.sizes)
        rows = torch.from_numpy(np.stack([labels, np.arange(len(labels))], 1)).float()
        classes = {f"{split}{k}": np.flatnonzero(labels == k) for k in range(len(self.sizes))}
        return datamodules.ClassTasks(ArrayItems(rows), classes, "")


def counts(data, episodes):
    """Each episode's classes, shots and queries, once it is known to be a sound episode."""
    for index in range(episodes):
        x, y, queries, labels = data.episode("test", index)
        inputs, both = torch.cat([x, queries]), torch.cat([y, labels])
        ways = data.ways("test", index)
        assert len(inputs[:, 1].unique()) == len(inputs), "no example twice"
        assert len(torch.stack([inputs[:, 0], both], 1).unique(dim=0)) == len(inputs[:, 0].unique()) == ways
        classes = np.array([int(x[y == k][0, 0]) for k in range(ways)])
        yield classes, y.bincount().numpy(), labels.bincount(minlength=ways).numpy()


def test_ways_and_each_classs_shots_are_uniform_over_their_ranges():
    _, shots, queries = zip(*counts(Numbered(ways=(3, 7), shots=(2, 5), queries=3), 400), strict=True)
    ways = np.bincount(list(map(len, shots)))
    assert len(ways) == 8 and not ways[:3].any() and scipy.stats.chisquare(ways[3:]).pvalue > 0.01
    each = np.bincount(np.concatenate(shots))
    assert len(each) == 6 and not each[:2].any() and scipy.stats.chisquare(each[2:]).pvalue > 0.01
    assert set(np.concatenate(queries)) == {3} and np.mean([len(set(s)) > 1 for s in shots]) > 0.9


@pytest.mark.parametrize("concentration", [0.3, 2.0, 50.0])
def test_shares_follow_the_dirichlet_distribution(concentration):
    shares = datamodules.Draws(0, "shares", range(4000)).dirichlet(concentration, 5)
    assert scipy.stats.kstest(shares[:, 3], scipy.stats.beta(concentration, 4 * concentration).cdf).pvalue > 0.01


@pytest.mark.parametrize("size", [200, 20])
def test_imbalanced_queries_keep_their_shares_even_in_small_classes(size):
    queries = np.stack([each for _, _, each in counts(Numbered([size] * 8, query_imbalance=2.0), 300)])
    assert set(queries.sum(1)) == {75} if size == 200 else queries.sum(1).max() <= 75
    assert (queries / queries.sum(1, keepdims=True)).std() == pytest.approx(scipy.stats.beta(2, 8).std(), rel=0.1)


def test_meta_dataset_episodes_follow_its_rule():
    random = np.random.default_rng(0)
    sizes = random.integers(4, 160, 60)
    found = list(counts(Numbered(sizes, sampling="meta-dataset"), 250))
    assert min(len(c) for c, _, _ in found) == 5 and max(len(c) for c, _, _ in found) == 50
    expected = []
    for classes, shots, queries in found:
        n, q = sizes[classes], min(10, sizes[classes].min() // 2)
        assert set(queries) == {q} and shots.min() >= 1 and shots.sum() <= 500
        total = min(500, np.ceil((1 - random.random()) * np.minimum(100, n - q)).sum())
        shares = n * np.exp(random.uniform(np.log(0.5), np.log(2), len(n)))
        expected.append(np.minimum(np.floor(shares / shares.sum() * (total - len(n))) + 1, n - q))
    for summary in (np.sum, np.max):
        ours = [summary(shots) for _, shots, _ in found]
        assert scipy.stats.ks_2samp(ours, list(map(summary, expected))).pvalue > 0.01


@pytest.mark.parametrize(
    "make",
    [
        lambda: Numbered(ways=(2, 3), shots=(1, 2), queries=1, tasks_per_step=12),
        lambda: datamodules.Subspace(ways=(2, 3), queries=2, query_imbalance=1.0, tasks_per_step=12),
        lambda: datamodules.Sinusoid(shots=(3, 5), tasks_per_step=12),
    ],
)
def test_an_episode_is_the_same_in_any_batch_and_on_any_process(make):
    data, seen = make(), []
    loader = data.train_dataloader()
    for loader.rank, loader.world_size in ((0, 1), (0, 2), (1, 2)):
        groups = loader[1].groups
        assert 1 < len(groups) < len(loader[1]), "episodes of one shape are stacked"
        for group in groups:
            for i, index in enumerate(group.indices):
                assert_close(group.episodes.select(i), data.episode("train", index))
                seen.append(index)
    assert sorted(seen) == sorted([*range(12, 24)] * 2)


def test_a_range_of_one_value_is_the_fixed_episode():
    assert_close(Numbered(ways=(4, 4), shots=(2, 2)).episode("val", 3), Numbered(ways=4, shots=2).episode("val", 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ways": (7, 3)}, "the least and the most"),
        ({"ways": (1, 3)}, "at least 2"),
        ({"shots": (0, 3)}, "at least 1"),
        ({"ways": (5, 31)}, "need 31 classes"),
        ({"shots": (1, 190)}, "has 200 examples"),
        ({"query_imbalance": 0.0}, "query_imbalance must be"),
        ({"ways": None, "query_imbalance": 2.0}, "no classes"),
        ({"sizes": [9] * 4, "sampling": "meta-dataset"}, "need 5 classes"),
    ],
)
def test_what_cannot_be_drawn_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Numbered(**options).episode("test", 0)
