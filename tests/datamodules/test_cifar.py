"""CIFAR-FS and FC100, from either layout."""

import pickle

import numpy as np
import pytest
from PIL import Image
from torch.testing import assert_close

from datamodules import CIFARFS, FC100, InputError
from datamodules.sampling.episode import SPLITS

pytestmark = pytest.mark.filterwarnings("ignore:The .* split in")
NAMES = sorted(name for names in CIFARFS.class_names.values() for name in names.split())


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """torchvision's pickles and folders of images, which hold three pictures of each class in different orders."""
    root, random = tmp_path_factory.mktemp("cifar"), np.random.default_rng(0)
    (pickles := root / "pickled" / "cifar-100-python").mkdir(parents=True)
    (pickles / "meta").write_bytes(pickle.dumps({"fine_label_names": NAMES}))
    for part, each in (("train", 2), ("test", 1)):
        labels = random.permutation(np.repeat(range(100), each)).tolist()
        pixels = random.integers(256, size=(len(labels), 3, 32, 32), dtype=np.uint8)
        (pickles / part).write_bytes(pickle.dumps({"data": pixels.reshape(-1, 3072), "fine_labels": labels}))
        for i, (label, image) in enumerate(zip(labels, pixels, strict=True)):
            (folder := root / "folders" / part / NAMES[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"{999 - i}.png")
    return root / "pickled", root / "folders"


@pytest.mark.parametrize("source", [CIFARFS, FC100])
def test_both_layouts_give_the_same_episodes(source, layouts):
    pickled, folders = (source(root, queries=2) for root in layouts)
    for split in SPLITS:
        assert pickled.tasks(split).fingerprint == folders.tasks(split).fingerprint
        assert_close(pickled.episode(split, 3), folders.episode(split, 3), rtol=0, atol=0)


@pytest.mark.parametrize(("source", "folder"), [(CIFARFS, "cifar-fs"), (FC100, "fc100")])
def test_the_splits_are_the_published_ones(source, folder, real_data):
    for split in SPLITS:
        published = (real_data / "cifar-100" / folder / f"{split}.txt").read_text().split()
        assert sorted(source.class_names[split].split()) == sorted(published)


def test_missing_data_is_named_where_it_may_not_be_downloaded(tmp_path):
    with pytest.raises(InputError, match="cifar-100-python"):
        CIFARFS(tmp_path, download=False).setup("fit")
