"""Omniglot and Mini-ImageNet: their splits, layouts, cache and downloads."""

import functools
import hashlib
import http.server
import os
import pickle
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import datamodules
import fewshot
from datamodules import InputError, MiniImageNet, Omniglot
from datamodules.sampling.episode import SPLITS
from datamodules.storage.cache import cached_images
from datamodules.storage.ravi import CLASSES

pytestmark = pytest.mark.filterwarnings("ignore:The .* split in .* images, not")


def fingerprints(data):
    return [data.tasks(split).fingerprint for split in SPLITS]


def characters(data, split):
    return {name.rpartition("/")[0] for name in data.tasks(split).classes}


def test_the_vinyals_split_is_the_published_one(real_data):
    data = Omniglot(real_data)
    for split in SPLITS:
        published = set((real_data / "omniglot" / "vinyals" / f"{split}.txt").read_text().split())
        assert characters(data, split) == published
        assert len(data.tasks(split).classes) == 4 * len(published)


def test_the_lake_split_tests_on_the_evaluation_alphabets(real_data):
    data = Omniglot(real_data, split="lake")
    names = zipfile.ZipFile(real_data / "omniglot" / "images_evaluation.zip").namelist()
    assert characters(data, "test") == {"/".join(n.split("/")[1:3]) for n in names if n.endswith(".png")}
    assert [len(data.tasks(split).classes) for split in SPLITS] == [792, 172, 659]


def test_real_drawings_are_anti_aliased_with_ink_at_one(real_data):
    x = Omniglot(real_data).episode("test", 0).query_x
    assert x.shape == (75, 1, 28, 28) and x.median() == 0 and x.max() == 1 and len(x.unique()) > 100


def test_ravis_classes_are_the_published_ones(real_data):
    for split in SPLITS:
        lines = (real_data / "mini-imagenet" / "ravi" / f"{split}.csv").read_text().split()[1:]
        assert {line.split(",")[1] for line in lines} == CLASSES[split]
    classes = MiniImageNet(real_data).tasks("val").classes
    assert classes.keys() == CLASSES["val"] and {len(rows) for rows in classes.values()} == {600}


@pytest.mark.parametrize("split", ["vinyals", "lake"])
def test_no_drawing_is_sampled_in_two_splits_under_any_turn(omniglot, split):
    data = Omniglot(omniglot, split=split, rotations=True)

    def sampled(name):
        images = torch.cat([data.episode(name, i).query_x for i in range(20)])
        return {image.rot90(k, (1, 2)).numpy().tobytes() for image in images for k in range(4)}

    train, val, test = map(sampled, SPLITS)
    assert not (train & val or train & test or val & test)


def test_torchvisions_folder_gives_the_archives_data(omniglot, tmp_path):
    for archive in omniglot.glob("*.zip"):
        zipfile.ZipFile(archive).extractall(tmp_path / "omniglot-py")
    assert fingerprints(Omniglot(tmp_path)) == fingerprints(Omniglot(omniglot))


def test_a_truncated_archive_is_named(omniglot, tmp_path):
    root = shutil.copytree(omniglot, tmp_path / "copy")
    os.truncate(root / "images_evaluation.zip", 5000)
    with pytest.raises(InputError, match=r"images_evaluation.zip is truncated or corrupt"):
        Omniglot(root).setup("fit")


def write_layout(layout, source, root):
    for split in SPLITS:
        files = sorted((source / split).glob("*/*.jpg"))
        labels = [path.parent.name for path in files]
        pixels, names = np.stack([Image.open(path) for path in files]), sorted(set(labels))
        if layout in ("csv", "ilsvrc"):
            rows = "".join(f"{path.name},{path.parent.name}\n" for path in files)
            (root / f"{split}.csv").write_text(f"filename,label\n{rows}")
        if layout == "csv":
            (root / "images").mkdir(exist_ok=True)
            for path in files:
                shutil.copy(path, root / "images")
        elif layout == "ilsvrc":
            # Listed images take the odd ranks. The numbers sort differently as text.
            for path in files:
                (folder := root / "train" / path.parent.name).mkdir(parents=True, exist_ok=True)
                rank = int(path.stem[9:])
                shutil.copy(path, folder / f"{folder.name}_{rank**3}.JPEG")
                Image.new("L", (90, 70)).save(folder / f"{folder.name}_{rank**3 + 1}.JPEG")
        elif layout == "tar":
            with tarfile.open(root / f"{split}.tar.gz", "w:gz") as archive:
                archive.add(source / split, split)
        elif layout == "cache":
            rows = {name: [i for i, label in enumerate(labels) if label == name] for name in reversed(names)}
            name = f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl"
            (root / name).write_bytes(pickle.dumps({"image_data": pixels, "class_dict": rows}))
        elif layout == "gidaris":
            numbers = {name: 80 - i for i, name in enumerate(names)}
            content = {
                "data": pixels,
                "labels": [numbers[label] for label in labels],
                "catname2label": numbers,
            }
            name = f"miniImageNet_category_split_{split.replace('train', 'train_phase_train')}.pickle"
            (root / name).write_bytes(pickle.dumps(content, protocol=2))


@pytest.mark.parametrize("layout", ["csv", "ilsvrc", "tar", "cache", "gidaris"])
def test_every_layout_gives_the_same_data(layout, mini_imagenet, tmp_path):
    write_layout(layout, mini_imagenet, tmp_path)
    assert fingerprints(MiniImageNet(tmp_path, queries=2)) == fingerprints(MiniImageNet(mini_imagenet, queries=2))


def test_a_list_saved_by_a_spreadsheet_is_the_same_list(mini_imagenet, tmp_path):
    write_layout("csv", mini_imagenet, tmp_path)
    lines = (tmp_path / "val.csv").read_text().replace(",", ";").split()
    (tmp_path / "val.csv").write_text("\ufeffValidation list\r\n\r\n" + "\r\n;\r\n".join(lines))
    assert fingerprints(MiniImageNet(tmp_path, queries=2)) == fingerprints(MiniImageNet(mini_imagenet, queries=2))


def test_a_pickles_code_never_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "mini-imagenet-cache-test.pkl").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(InputError, match=r"asks to run \w+\.mkdir"):
        MiniImageNet(tmp_path).setup("test")
    assert not (tmp_path / "ran").exists()


def test_swapped_missing_and_corrupt_splits_are_named(mini_imagenet, tmp_path):
    root = shutil.copytree(mini_imagenet, tmp_path / "copy")
    shutil.rmtree(root / "val")
    with pytest.raises(InputError, match=r"val split is missing. Put one of these"):
        MiniImageNet(root).setup("validate")
    shutil.copytree(root / "test", root / "val")
    with pytest.raises(InputError, match="swapped"):
        MiniImageNet(root).setup("validate")
    os.truncate(damaged := next(root.glob("test/*/*.jpg")), 700)
    with pytest.raises(InputError, match=damaged.name):
        MiniImageNet(root).setup("test")


def test_only_training_images_are_augmented(mini_imagenet):
    plain, augmented = (MiniImageNet(mini_imagenet, queries=2, augment=flag) for flag in (False, True))
    assert torch.equal(plain.episode("val", 0).query_x, augmented.episode("val", 0).query_x)
    assert not torch.equal(plain.episode("train", 0).support_x, augmented.episode("train", 0).support_x)


def test_only_training_images_take_the_crop_size(mini_imagenet):
    data = MiniImageNet(mini_imagenet, queries=2, crop_size=48)
    assert data.episode("train", 0).query_x.shape[1:] == (3, 48, 48)
    assert data.episode("val", 0).query_x.shape[1:] == data.dimensions().input_shape == (3, 84, 84)
    with pytest.raises(InputError, match="crop_size"):
        MiniImageNet(mini_imagenet, crop_size=85)
    with pytest.raises(InputError, match=r"Raise --data\.crop_size"):
        fewshot.MAML(fewshot.Conv4((3, 84, 84), 5, filters=2)).check(data, "fit")


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A one-file source, and a reader that counts how often it is decoded."""
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "source").write_bytes(b"ab")
    builds = []

    def decode():
        builds.append(1)
        return ["x"] * len(path.read_bytes()), (np.full((1, 2, 2), byte, np.uint8) for byte in path.read_bytes())

    return (
        path,
        builds,
        lambda: cached_images("test", tmp_path, [path], decode).items.rows[:, 0, 0, 0].tolist(),
    )


def test_many_readers_of_a_cold_cache_build_it_once(source):
    _, builds, read = source
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda _: read(), range(6))) == [[97, 98]] * 6
    assert len(builds) == 1


def test_the_cache_follows_the_source_and_survives_damage(source, tmp_path):
    path, builds, read = source
    read()
    path.write_bytes(b"abc")
    assert read() == [97, 98, 99]
    [array] = tmp_path.glob("cache/*/*.u8")
    os.truncate(array, 3)
    assert read() == read() == [97, 98, 99] and len(builds) == 3


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder that a server on loopback offers for download, to this package alone and at the third try."""
    (folder := tmp_path / "served").mkdir()
    monkeypatch.setattr("datamodules.storage.download._PAUSES", (0, 0, 0))
    mishaps = ["busy", "cut short"]

    class Unreliable(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if not self.headers["User-Agent"].startswith("fewshot/"):
                self.send_error(403)
            elif not mishaps:
                super().do_GET()
            elif mishaps.pop() == "busy":
                self.send_error(503)
            else:
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\npart")

    handler = functools.partial(Unreliable, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("FEWSHOT_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_missing_omniglot_downloads_once_and_leaves_the_root_alone(mirror, omniglot, tmp_path, monkeypatch):
    for archive in omniglot.glob("*.zip"):
        shutil.copy(archive, mirror)
        monkeypatch.setitem(
            datamodules.sources.omniglot.MD5, archive.stem, hashlib.md5(archive.read_bytes()).hexdigest()
        )
    (root := tmp_path / "empty").mkdir()
    assert fingerprints(Omniglot(root)) == fingerprints(Omniglot(omniglot))
    shutil.rmtree(mirror)
    assert fingerprints(Omniglot()) == fingerprints(Omniglot(omniglot))
    assert not list(root.iterdir())


def test_missing_mini_imagenet_downloads(mirror, mini_imagenet, monkeypatch):
    write_layout("cache", mini_imagenet, mirror)
    with pytest.raises(InputError, match="lacks 600 images"):
        MiniImageNet(queries=2).setup("test")
    source = datamodules.sources.mini_imagenet
    classes = {split: frozenset(MiniImageNet(mini_imagenet).load(split).classes) for split in source.CLASSES}
    monkeypatch.setattr(source, "CLASSES", classes)
    monkeypatch.setattr(source, "IMAGES_PER_CLASS", 6)
    assert fingerprints(MiniImageNet(queries=2)) == fingerprints(MiniImageNet(mini_imagenet, queries=2))


def test_a_warning_page_in_place_of_a_download_is_refused_and_not_kept(mirror, tmp_path):
    (mirror / "mini-imagenet-cache-test.pkl").write_text("<html>Too large to scan for viruses</html>")
    with pytest.raises(InputError, match=r"sent something other.*Put one of these"):
        MiniImageNet().setup("test")
    with pytest.raises(InputError, match=r"Could not download .*HTTP 404.*Put images_background.zip"):
        Omniglot().setup("test")
    assert not [path for path in tmp_path.glob("cache/**/*") if path.is_file() and path.suffix != ".lock"]
