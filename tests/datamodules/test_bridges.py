import pytest
import torch
import torchvision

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
    trainer(2).fit(fewshot.ProtoNet(fewshot.Conv4((3, 16, 16), filters=4)), data)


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
