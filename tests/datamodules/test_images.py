"""Images and folders as people and instruments save them."""

import shutil

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import torchvision
from PIL import Image, ImageOps

from datamodules import FromDataset, ImageFolder, InputError
from datamodules.errors import warn_once
from datamodules.sampling.episode import SPLITS
from datamodules.storage.decoding import picture_of
from datamodules.storage.depth import shared_levels
from datamodules.storage.images import ImageFormat
from datamodules.tables.files import read_table

GREY = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 9), dtype=np.uint8)).resize((45, 30))


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    GREY.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def transparent(path):
    """Black ink whose opacity carries the picture."""
    Image.merge("RGBA", [Image.new("L", GREY.size)] * 3 + [GREY.point(lambda value: 255 - value)]).save(path)


def deep(bits):
    return (np.asarray(GREY) / 255 * (2**bits - 1)).round().astype(np.uint16)


def infrared(values):
    return np.dstack([values] * 3 + [values[::-1]])


SAVED = {
    "exif.png": turned,
    "exif.tiff": turned,
    "rgb.PNG": lambda path: GREY.convert("RGB").save(path),
    "palette.gif": lambda path: GREY.convert("P").save(path),
    "16-bit.png": lambda path: Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save(path),
    "16-bit.tif": lambda path: Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save(path),
    "alpha.png": transparent,
    "cmyk.tiff": lambda path: GREY.convert("CMYK").save(path),
    "10-bit.png": lambda path: Image.fromarray(deep(10)).save(path),
    "12-bit.tif": lambda path: tifffile.imwrite(path, deep(12), byteorder=">", compression="lzw"),
    "14-bit.pgm": lambda path: Image.fromarray(deep(14)).save(path),
    "12-bit colour.png": lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([deep(12)] * 3))),
    "12-bit planes.tif": lambda path: tifffile.imwrite(
        path, np.stack([deep(12)] * 3), photometric="rgb", planarconfig="separate"
    ),
    "12-bit colour.ppm": lambda path: path.write_bytes(
        b"P6 45 30 65535\n" + np.dstack([deep(12)] * 3).astype(">u2").tobytes()
    ),
    "imagej.tif": lambda path: tifffile.imwrite(path, np.stack([GREY] * 3), imagej=True, metadata={"axes": "CYX"}),
    "heic.jpg": lambda path: pillow_heif.from_pillow(GREY.convert("RGB")).save(path, quality=-1),
    "32-bit.tif": lambda path: tifffile.imwrite(path, deep(12).astype(np.int32)),
    "float.tif": lambda path: tifffile.imwrite(path, np.asarray(GREY, np.float32) / 255),
    "white is zero.tif": lambda path: tifffile.imwrite(path, 65535 - deep(16), photometric="miniswhite"),
    "white is zero, 12.tif": lambda path: tifffile.imwrite(path, 4095 - deep(12), photometric="miniswhite"),
    "white is zero, from the top.tif": lambda path: tifffile.imwrite(path, 65535 - deep(12), photometric="miniswhite"),
    "turned 12-bit.tif": lambda path: tifffile.imwrite(path, np.rot90(deep(12)), extratags=[(274, "H", 1, 6)]),
    "infrared.tif": lambda path: tifffile.imwrite(path, infrared(deep(8)).astype(np.uint8)),
    "infrared, 12-bit.tif": lambda path: tifffile.imwrite(path, infrared(deep(12))),
    "four bands.tif": lambda path: tifffile.imwrite(
        path, infrared(deep(12)), photometric="minisblack", planarconfig="contig"
    ),
    "infrared.png": lambda path: Image.fromarray(infrared(deep(8)).astype(np.uint8)).save(path),
    "really a png.tif": lambda path: GREY.save(path, "PNG"),
    "猫.webp": lambda path: GREY.save(path, lossless=True),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_photograph_gives_the_clean_files_pixels(name, tmp_path):
    SAVED[name](tmp_path / name)
    clean = np.asarray(GREY.resize((20, 20), Image.Resampling.LANCZOS))
    assert (ImageFormat(20).read(tmp_path / name) == clean).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_undone_as_pillow_does_it(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    GREY.save(tmp_path / "a.png", exif=exif)
    expected = ImageFormat(20).convert(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
    assert (ImageFormat(20).read(tmp_path / "a.png") == expected).all()


def test_heic_and_signed_values_are_read(tmp_path):
    pillow_heif.from_pillow(GREY.convert("RGB")).save(tmp_path / "a.HEIC", quality=95)
    assert np.abs(ImageFormat(20).read(tmp_path / "a.HEIC") - ImageFormat(20).convert(GREY).astype(int)).mean() < 2
    tifffile.imwrite(tmp_path / "ct.tif", np.array([[-1000, 0], [500, 3000]], np.int16))
    assert ImageFormat(2, 1).read(tmp_path / "ct.tif").tolist() == [[[0, 64], [96, 255]]]


def with_value(values, value, rows=1):
    values = values.copy()
    values[:rows] = value
    return values


RAMP = np.linspace(0, 1, 400).reshape(20, 20)


@pytest.mark.parametrize(
    "values",
    [
        with_value((RAMP * 4095).round().astype(np.uint16), 65535),
        with_value(RAMP.astype(np.float32), -9999),
        with_value(RAMP.astype(np.float32), np.nan),
        293 + 5 * RAMP.astype(np.float32),
        (29300 + 500 * RAMP).round().astype(np.uint16),
    ],
    ids=["stuck", "no data", "nan", "kelvin", "centikelvin"],
)
def test_stuck_pixels_gaps_and_narrow_ranges_do_not_flatten_an_image(values):
    picture = picture_of(values)
    read = ImageFormat(20, 1, levels=shared_levels([picture])).convert(picture)
    assert read[0, 1:] / 255 == pytest.approx(RAMP[1:], abs=0.003)


def test_an_image_of_fewer_bits_than_its_set_is_not_blackened_in_silence():
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="nearly black, as 65535") as seen:
        for _ in range(2):
            ImageFormat(20, levels=shared_levels([picture_of(deep(16))])).convert(picture_of(deep(12)))
    assert len(seen) == 1


def test_infrared_over_water_and_a_negative_in_memory(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.dstack([GREY] * 3 + [with_value(np.asarray(GREY), 0, 20)]))
    tifffile.imwrite(tmp_path / "b.tif", 65535 - deep(16), photometric="miniswhite")
    for found in (
        ImageFormat(20).read(tmp_path / "a.tif"),
        ImageFormat(20).convert(picture_of(Image.open(tmp_path / "b.tif"))),
    ):
        assert (found == ImageFormat(20).convert(GREY)).all()


def test_a_cut_out_is_still_laid_over_white():
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 4), dtype=np.uint8)
    pixels[..., 3] = [0, 0, 0, 128, 255, 255, 255, 255]
    read = ImageFormat(8).convert(Image.fromarray(pixels)).transpose(1, 2, 0)
    assert (read[:, :3] == 255).all() and (read[:, 4:] == pixels[:, 4:, :3]).all()


@pytest.fixture
def twelve_bit(tmp_path):
    """Classes that differ in brightness, which scaling each image alone would lose. Gives the values from 0 to 1."""
    values = np.random.default_rng(0).uniform(size=(15, 3, 8, 8)) * np.resize([1, 0.2], 15)[:, None, None, None]
    for (label, i), _ in np.ndenumerate(values[..., 0, 0]):
        (tmp_path / f"c{label:02}").mkdir(exist_ok=True)
        Image.fromarray((values[label, i] * 4095).round().astype(np.uint16)).save(tmp_path / f"c{label:02}/{i}.png")
    return values.reshape(45, 8, 8)


def test_deep_images_share_one_scale_through_every_source(twelve_bit, tmp_path):
    pairs = [(Image.open(path), path.parent.name) for path in sorted(tmp_path.glob("*/*"))]
    sizes = {"size": 8, "queries": 1}
    sources = [FromDataset(pairs, queries=1), FromDataset(torchvision.datasets.ImageFolder(tmp_path), **sizes)]
    for data in (ImageFolder(tmp_path, **sizes), *sources):
        assert data.tasks("val").items.gather(np.arange(45))[:, 0] == pytest.approx(twelve_bit, abs=1 / 255)


def test_a_run_that_recorded_no_levels_keeps_all_16_bits(twelve_bit, tmp_path):
    data = ImageFolder(tmp_path, size=8, queries=1)
    data.setup("fit")
    data.adopt({"kind": "image", "size": 8, "channels": 3, "invert": False})
    assert data.tasks("val").items.gather(np.arange(45))[:, 0] == pytest.approx(twelve_bit / 16, abs=1 / 255)


def test_each_page_of_a_tiff_is_an_image_but_a_thumbnail_is_none(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "copy")
    with tifffile.TiffWriter(root / "class00/stack.tif") as stack:
        stack.write(np.asarray(GREY))
        stack.write(np.asarray(GREY)[::4, ::4], subfiletype=1)
        stack.write(np.asarray(GREY)[::-1])
    (root / "class00/raw.cr2").write_text("")
    with pytest.warns(UserWarning, match="Skipped 1 file.*raw.cr2"):
        tasks = ImageFolder(root, size=16).load("train")
    assert len(tasks.items) == 15 * 8 + 2
    flipped = ImageFormat(16).convert(GREY.transpose(Image.Transpose.FLIP_TOP_BOTTOM))
    assert (tasks.items.rows[9].numpy() == flipped).all()


def test_an_enormous_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 20000 20000 255 ")
    with pytest.raises(InputError, match="178 million pixels"):
        ImageFormat(20).read(tmp_path / "huge.pgm")


def split_names(data):
    return [set(data.tasks(split).classes) for split in SPLITS]


def test_a_folder_splits_by_class_whatever_the_training_seed_or_clutter(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "copy")
    for name in (".DS_Store", "class00/._0.png", "class00/Thumbs.db", "class01/notes.txt"):
        (root / name).write_text("not an image")
    train, val, test = names = split_names(ImageFolder(photos, size=16))
    assert len(train | val | test) == 15 and len(val) == len(test) == 5
    assert split_names(ImageFolder(root, size=16, seed=9)) == names != split_names(ImageFolder(root, split_seed=1))
    assert ImageFolder(root, size=16).tasks("val").fingerprint == ImageFolder(photos, size=16).tasks("val").fingerprint


def test_identical_images_are_reported_and_never_sampled_twice(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "copy")
    Image.open(root / "class00/0.png").save(root / "class07/copy.bmp")
    shutil.copy(root / "class03/0.png", root / "class03/again.png")
    data = ImageFolder(root, size=16)
    with pytest.warns(UserWarning, match=r"(?s)2 set.*class00/0.png = .*class07/copy.bmp \(left out"):
        sizes = {name: len(rows) for split in SPLITS for name, rows in data.tasks(split).classes.items()}
    assert (sizes["class00"], sizes["class07"], sizes["class03"]) == (7, 8, 8)


def test_split_folders_are_honoured_unless_they_share_a_class(photos, tmp_path):
    for i, folder in enumerate(sorted(photos.iterdir())):
        shutil.copytree(folder, tmp_path / ("Train", "validation", "test")[i // 5] / folder.name)
    assert split_names(ImageFolder(tmp_path, size=16))[1] == {f"class{i:02}" for i in range(5, 10)}
    shutil.copytree(photos / "class00", tmp_path / "test" / "Class00")
    with pytest.raises(InputError, match=r"share 1 class.*class00"):
        ImageFolder(tmp_path).setup("fit")


def test_a_class_whose_accent_is_encoded_in_two_ways_cannot_reach_two_splits(photos, tmp_path):
    spellings = "caf\u00e9", "cafe\u0301"
    (tmp_path / "t.csv").write_text("label,x\n{},1\n{},2\n".format(*spellings), "utf-8")
    with pytest.raises(InputError, match="encoded in two ways"):
        read_table(tmp_path / "t.csv", ["label"]).labels("label", exact=True)

    for i, place in enumerate(["train/a", "val/b", "val/c", "test/d", f"train/{spellings[0]}", f"test/{spellings[1]}"]):
        shutil.copytree(photos / f"class{i:02}", tmp_path / place)
    with pytest.raises(InputError, match="share 1 class"):
        ImageFolder(tmp_path).setup("fit")

    shutil.move(tmp_path / "test" / spellings[1], tmp_path / "train")
    with pytest.raises(InputError, match="encoded in two ways"):
        ImageFolder(tmp_path / "train").setup("fit")


@pytest.mark.parametrize("channels", [1, 3])
def test_a_lab_image_is_converted(channels, tmp_path):
    GREY.convert("RGB").convert("LAB").save(tmp_path / "lab.tif")
    GREY.save(tmp_path / "grey.png")
    lab, grey = (ImageFormat(20, channels).read(tmp_path / name).astype(int) for name in ("lab.tif", "grey.png"))
    assert np.abs(lab - grey).max() <= 3
