"""Episodes as the first release drew them. If these change, stored results no longer pair with new ones."""

import json
from pathlib import Path

import pytest
import torch

import datamodules

PINNED = Path(__file__).with_name("pinned.json")
EPISODES = ("train", 0), ("train", 70_001), ("val", 3), ("test", 999)
pytestmark = pytest.mark.filterwarnings("ignore:The .* split in .* images, not")


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 90

    def __getitem__(self, i):
        return i + torch.rand(3), i % 15


def table(get, **columns):
    path = get("tmp_path") / "table.csv"
    path.write_text("kind,x,y\n" + "".join(f"k{i % 15},{i % 15 + i / 999},{i % 7}\n" for i in range(180)))
    return datamodules.Table(path, **columns)


def task_sets(_):
    data = pytest.importorskip("learn2learn", reason="scripts/test.sh installs learn2learn").data
    items = data.MetaDataset(torch.utils.data.TensorDataset(torch.arange(60.0)[:, None], torch.arange(60) % 15))
    steps = (data.transforms.FusedNWaysKShots(items, 5, 2, filter_labels=[*range(i, i + 5)]) for i in (0, 5, 10))
    return datamodules.FromLearn2Learn(*(data.TaskDataset(items, [s, data.transforms.LoadData(items)]) for s in steps))


SOURCES = {
    "sinusoid": lambda get: datamodules.Sinusoid(noise=0.1, query_grid=True),
    "subspace": lambda get: datamodules.Subspace(),
    "omniglot": lambda get: datamodules.Omniglot(get("real_data"), augment=True),
    "omniglot, lake": lambda get: datamodules.Omniglot(get("real_data"), split="lake", supervised_batch=8),
    "mini-imagenet": lambda get: datamodules.MiniImageNet(get("real_data"), crop_size=48, queries=2),
    "folder": lambda get: datamodules.ImageFolder(get("photos"), size=16, augment=True),
    "table, classes": lambda get: table(get, label="kind", keep=["x"]),
    "table, tasks": lambda get: table(get, task="kind", target="y"),
    "data set": lambda get: datamodules.FromDataset(Noisy(), queries=2),
    "learn2learn": task_sets,
}


def sketch(data):
    """Each part's shape, and a mean that weighs every position differently."""
    parts = [part for split, index in EPISODES for part in data.episode(split, index)]
    weighted = [part.flatten().double() * torch.arange(1, part.numel() + 1).sqrt() for part in parts]
    return {
        "fingerprints": [data.tasks(split).fingerprint for split in ("train", "val", "test")],
        "shapes": [list(part.shape) for part in parts],
        "means": [x.mean().item() if len(x) else 0 for x in weighted],
    }


@pytest.mark.parametrize("name", SOURCES)
def test_episodes_are_those_of_the_first_release(name, request):
    found, pinned = sketch(SOURCES[name](request.getfixturevalue)), json.loads(PINNED.read_text())[name]
    assert found.pop("means") == pytest.approx(pinned.pop("means"), rel=1e-5, abs=1e-6)
    assert found == pinned
