import functools

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import fewshot
from datamodules import FromDataset, FromLearn2Learn, InputError
from datamodules.sampling.episode import SPLITS
from tests.helpers import trainer


@pytest.fixture
def l2l():
    return pytest.importorskip("learn2learn", reason="scripts/test.sh installs learn2learn")


def labelled(classes, relabel=False):
    """28×28 images whose mean is their class."""
    labels = torch.tensor(classes).repeat_interleave(6)
    images = labels.view(-1, 1, 1, 1) + 0.1 * torch.randn(len(labels), 1, 28, 28)
    return torch.utils.data.TensorDataset(images, labels - classes[0] * relabel)


def taskset(l2l, dataset, labels):
    meta, transforms = l2l.data.MetaDataset(dataset), l2l.data.transforms
    steps = [
        transforms.FusedNWaysKShots(meta, 3, 4, filter_labels=list(labels)),
    ]
    return l2l.data.TaskDataset(meta, [*steps, transforms.LoadData(meta), transforms.RemapLabels(meta)])


def test_a_torchvision_data_set_with_random_transforms_gives_pure_episodes(photos):
    transforms = torchvision.transforms
    dataset = torchvision.datasets.ImageFolder(
        photos, transforms.Compose([transforms.RandomCrop(16), transforms.ToTensor()])
    )
    data = FromDataset(dataset, queries=2, tasks_per_step=3, val_episodes=2)
    assert torch.equal(data.train_dataloader()[1].episodes.query_x[1], data.episode("train", 4).query_x)
    assert len(set().union(*(data.tasks(split).classes for split in SPLITS))) == 15
    # Each input is a 16×16 window of a file of its class.
    episode = data.episode("val", 0)
    files = [(torchvision.transforms.ToTensor()(dataset.loader(path)), label) for path, label in dataset.samples]
    owners = [
        next(
            label
            for image, label in files
            if (image.unfold(1, 16, 1).unfold(2, 16, 1) == x[:, None, None]).all(0).all((2, 3)).any()
        )
        for x in episode.support_x
    ]
    assert sorted(map(str, owners)) == sorted(data.tasks("val").classes)


def test_pil_images_need_no_transform(photos):
    x = FromDataset(torchvision.datasets.ImageFolder(photos), size=20, queries=2).episode("val", 0).support_x
    assert x.shape == (5, 3, 20, 20) and 0.5 < x.max() <= 1


def test_task_sets_keep_their_classes_and_train_a_learn2learn_backbone(l2l):
    dataset, parts = labelled(range(12)), (range(4), range(4, 8), range(8, 12))
    data = FromLearn2Learn(*(taskset(l2l, dataset, part) for part in parts), ways=3, shots=2, queries=2, val_episodes=2)
    episode = data.episode("val", 5)
    classes = episode.support_x.mean((1, 2, 3)).round()
    assert (
        set(classes.tolist()) < {4, 5, 6, 7}
        and len(set(zip(classes.tolist(), episode.support_y.tolist(), strict=True))) == 3
    )
    assert torch.equal(episode.query_x, data.episode("val", 5).query_x)
    learner = fewshot.MAML(l2l.vision.models.OmniglotCNN(3, hidden_size=8))
    before = learner.network.classifier.weight.clone()
    trainer(2).fit(learner, data)
    assert not torch.equal(before, learner.network.classifier.weight)


def test_task_sets_that_sample_the_same_classes_are_refused(l2l):
    dataset, parts = labelled(range(12)), (range(4), range(4, 8), (3, 9, 10))
    with pytest.raises(InputError, match=r"train and test splits overlap.*'3'"):
        FromLearn2Learn(*(taskset(l2l, dataset, part) for part in parts))


def test_splits_that_number_their_own_classes_are_compared_by_content(l2l):
    a, b, c = (l2l.data.MetaDataset(labelled(range(i, i + 5), relabel=True)) for i in (0, 5, 10))
    assert FromLearn2Learn(a, b, c, local_labels=True).episode("test", 0).support_x.min() > 9
    with pytest.raises(InputError, match="identical examples"):
        FromLearn2Learn(a, b, a, local_labels=True)


class Numbered(torch.utils.data.Dataset):
    """Item i is `make(i)`, of class i % 15."""

    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 90

    def __getitem__(self, i):
        return self.make(i)


def test_supervised_batches_follow_the_index_and_not_the_global_generator():
    data = FromDataset(Numbered(lambda i: (i + torch.rand(3), i % 15)), supervised_batch=8, queries=2)
    first, state = data.episode("train", 5).support_x, torch.get_rng_state()
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    assert torch.equal(data.episode("train", 5).support_x, first) and first.frac().unique().numel() == 24


def test_a_lambda_transform_reaches_a_spawned_worker(monkeypatch):
    spawning = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="spawn")
    monkeypatch.setattr("datamodules.sampling.loader.DataLoader", spawning)
    data = FromDataset(Numbered(lambda i: (i + torch.rand(3), i % 15)), queries=2, val_episodes=2, num_workers=1)
    [batch] = data.val_dataloader()
    assert torch.equal(batch.episodes.query_x[1], data.episode("val", 1).query_x)


def test_items_may_be_dicts_and_inputs_tuples():
    words = Numbered(lambda i: {"ids": [i, 1], "mask": [1, 0], "text": "a", "label": i % 15})
    x, y, _, _ = FromDataset(words, queries=2).episode("val", 0)
    assert (
        x.keys() == {"ids", "mask"} and x["mask"].tolist() == [[1, 0]] * 5 and len(set(x["ids"][:, 0] % 15)) == len(y)
    )
    assert torch.equal(FromDataset(words, queries=2, inputs=["ids"]).episode("val", 0).support_x, x["ids"])
    pairs = Numbered(lambda i: ((torch.tensor([i]), torch.tensor([-i])), i % 15))
    first, second = FromDataset(pairs, queries=2).episode("val", 0).support_x
    assert torch.equal(first, -second) and torch.equal(first[:, 0], x["ids"][:, 0])
    with pytest.raises(InputError, match="Name one as `target`"):
        FromDataset(words, queries=2, inputs=["ids", "label"]).episode("val", 0)
    with pytest.raises(InputError, match="one value"):
        FromDataset(Numbered(lambda i: (torch.ones(2), torch.ones(2), i % 15))).episode("val", 0)


def test_sixteen_bit_pil_images_are_scaled():
    pictures = Numbered(lambda i: (Image.fromarray(np.full((4, 4), 257 * i, np.uint16)), i % 15))
    x = FromDataset(pictures, queries=2).episode("val", 0).support_x
    rows = FromDataset(Numbered(lambda i: (torch.tensor(float(i)), i % 15)), queries=2).episode("val", 0).support_x
    torch.testing.assert_close(x[:, 0, 0, 0], rows / 255)
