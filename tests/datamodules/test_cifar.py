"""CIFAR-FS and FC100, from either layout."""

import pytest
from torch.testing import assert_close

from datamodules import CIFARFS, FC100, InputError
from datamodules.sampling.episode import SPLITS
from tests.helpers import make_cifar

pytestmark = pytest.mark.filterwarnings("ignore:The .* split in")


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """torchvision's pickles and folders of images, which hold three pictures of each class in different orders."""
    root = make_cifar(tmp_path_factory.mktemp("cifar"))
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
