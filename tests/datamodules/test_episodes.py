"""The sampler's promises: no leak, no gap, and no state."""

import itertools

import numpy as np
import pytest
import scipy.stats
import torch

import datamodules
from datamodules import ClassTasks, Draws, EpisodicDataModule, InputError
from datamodules.sampling.augment import Augment
from datamodules.storage.items import ArrayItems
from tests.helpers import Patterns


class Numbered(EpisodicDataModule):
    """An input is (class, item), so that a test can see what was drawn."""

    def __init__(self, sizes=(4, 4, 5, 9, 6, 4), **kwargs):
        super().__init__(**{"ways": 3, "shots": 2, "queries": 2} | kwargs)
        self.sizes = sizes

    def load(self, split):
        rows = torch.tensor([(c, i) for c, size in enumerate(self.sizes) for i in range(size)])
        classes = {f"c{c}": np.flatnonzero(rows[:, 0] == c) for c in range(len(self.sizes))}
        return ClassTasks(ArrayItems(rows), classes, "")


def many(data, count=2000, split="train"):
    return data.tasks(split).draw(Draws(0, split, range(count)), data.size(split))


def same(a, b):
    return all(map(torch.equal, a, b))


def test_the_hash_is_splitmix64():
    draws = Draws(0, "", [0])
    draws._keys[:] = 1234567
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert draws.uniform(3)[0].tolist() == [(value >> 11) / 2**53 for value in published]


def test_every_ordered_choice_is_equally_likely():
    picks = Draws(0, "x", range(12000)).choose(3, 5)
    seen, counts = np.unique(picks, axis=0, return_counts=True)
    assert set(map(tuple, seen)) == set(itertools.permutations(range(5), 3))
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_normal_draws_are_normal():
    assert scipy.stats.kstest(Draws(0, "x", range(100)).normal(100).ravel(), "norm").pvalue > 0.001


def test_support_and_queries_never_share_an_item_even_in_a_class_with_none_to_spare():
    episodes = many(Numbered())
    for items in torch.cat([episodes.support_x, episodes.query_x], 1).tolist():
        assert len(set(map(tuple, items))) == 12


def test_a_label_is_one_class_within_an_episode_and_any_class_across_them():
    episodes = many(Numbered())
    pairs = torch.stack([torch.cat([episodes.support_x, episodes.query_x], 1)[..., 0],
                         torch.cat([episodes.support_y, episodes.query_y], 1)], 2)  # fmt: skip
    assert all(len(set(map(tuple, episode))) == 3 for episode in pairs.tolist())
    first = pairs[:, 0]
    assert scipy.stats.chisquare(torch.bincount(first[:, 0] * 3 + first[:, 1])).pvalue > 0.001


def test_position_says_nothing_of_the_label():
    for column in many(Numbered()).query_y.T:
        assert scipy.stats.chisquare(column.bincount()).pvalue > 0.001


def test_every_item_is_drawn():
    assert len(many(Numbered()).support_x.flatten(0, 1).unique(dim=0)) == 32


@pytest.mark.parametrize("make", [Patterns, datamodules.Sinusoid, datamodules.Subspace])
def test_an_episode_is_the_same_alone_and_in_any_batch(make):
    batch = make(tasks_per_step=4).train_dataloader()[2]
    assert same(batch.episodes.select(1), make(tasks_per_step=7).episode("train", 9))
    assert not same(batch.episodes.select(1), batch.episodes.select(2))


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_change_nothing(workers):
    plain, parallel = (itertools.islice(Patterns(num_workers=n).train_dataloader(), 5) for n in (0, workers))
    assert all(same(a.episodes, b.episodes) for a, b in zip(plain, parallel, strict=True))


def test_only_the_evaluation_seed_changes_evaluation():
    a, b, c = (
        Patterns(seed=1),
        Patterns(seed=2, train_ways=7, tasks_per_step=1),
        Patterns(seed=1, eval_seed=1),
    )
    assert same(a.episode("test", 3), b.episode("test", 3))
    assert not same(a.episode("test", 3), c.episode("test", 3))
    assert same(a.episode("train", 3), c.episode("train", 3))
    assert not same(a.episode("train", 3), Patterns(seed=2).episode("train", 3))


@pytest.mark.parametrize("processes", [1, 2, 3, 9])
def test_ranks_share_each_evaluation_episode_exactly_once(processes):
    loader, indices = Numbered(test_episodes=207).test_dataloader(), []
    for loader.rank in range(processes):
        loader.world_size = processes
        indices += [index for batch in loader for index in batch.indices]
    assert sorted(indices) == list(range(207))


def test_supervised_batches_cover_the_data_once_a_pass_with_global_labels():
    batches = many(Numbered(supervised_batch=8), count=8)
    assert torch.equal(batches.support_x[..., 0], batches.support_y)
    first, second = batches.support_x.view(2, 32, 2)
    assert len(first.unique(dim=0)) == len(second.unique(dim=0)) == 32
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ways": 7}, "need 7 classes, but the val split has 6"),
        ({"shots": 3}, "'c0'.* has 4 examples.*need 5"),
    ],
)
def test_an_impossible_episode_is_refused_with_the_counts(options, message):
    with pytest.raises(InputError, match=message):
        Numbered(**options).setup("validate")


def test_a_sinusoid_is_a_wave_within_its_ranges():
    data = datamodules.Sinusoid(amplitude=(2, 3), phase=(0.5, 1), frequency=(2, 2), inputs=(0, 4), queries=50)
    for i in range(20):
        _, _, x, y = data.episode("test", i)
        basis = torch.cat([(2 * x).sin(), (2 * x).cos()], 1)
        a, b = coefficients = torch.linalg.lstsq(basis, y).solution
        torch.testing.assert_close(basis @ coefficients, y, atol=1e-4, rtol=0)
        assert 2 <= a.hypot(b) <= 3 and 0.5 <= b.atan2(a) <= 1 and 0 <= x.min() < x.max() <= 4


def test_sinusoid_noise_has_the_stated_size():
    assert many(datamodules.Sinusoid(amplitude=(0, 0), noise=0.3)).query_y.std() == pytest.approx(0.3, rel=0.02)


def test_subspace_variance_is_ten_along_its_directions_and_one_elsewhere():
    data = datamodules.Subspace(classes=2000)
    variances = many(data).support_x.flatten(0, 1).double().T.cov()
    expected = torch.eye(40) + 9 * torch.from_numpy(data.directions @ data.directions.T)
    torch.testing.assert_close(variances, expected, atol=0.4, rtol=0)


def test_augmentation_flips_half_and_otherwise_keeps_the_image():
    images = torch.rand(1, 200, 3, 8, 8)
    result = Augment(flip=True)(images, Draws(0, "x", [0]))[0]
    kept, flipped = ((result - x).abs().amax((1, 2, 3)) < 1e-5 for x in (images[0], images[0].flip(-1)))
    assert (kept ^ flipped).all() and 75 < flipped.sum() < 125


def test_crops_stay_inside_and_jitter_stays_in_range():
    ramp = torch.linspace(0, 1, 50).expand(1, 100, 3, 50, 50)
    rows = Augment(crop=0.5)(ramp, Draws(0, "x", [0]))[0, :, 0, 0]
    assert (rows.diff()[:, 1:-1] > 0).all() and 0.49 < (rows[:, -1] - rows[:, 0]).min() < 0.55
    jittered = Augment(jitter=0.4)(ramp, Draws(0, "x", [0]))
    assert jittered.min() >= 0 and jittered.max() <= 1 and jittered.mean((2, 3, 4)).std() > 0.05


def test_a_smaller_crop_keeps_the_scale_of_the_image():
    ramp = torch.arange(50.0).expand(1, 100, 3, 50, 50)
    result = Augment(crop=0.4, largest=0.4, size=20)(ramp, Draws(0, "x", [0]))
    assert result.shape == (1, 100, 3, 20, 20) and torch.allclose(result.diff(), torch.tensor(1.0), atol=1e-4)
    assert result.min() < 2 and result.max() > 47
