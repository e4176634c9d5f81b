"""Photographs, folders and tables as people save them."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps

from datamodules import ImageFolder, InputError, Table
from datamodules.sampling.episode import SPLITS
from datamodules.storage import table_files
from datamodules.storage.images import ImageFormat
from datamodules.storage.table_files import read_table

GREY = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 9), dtype=np.uint8)).resize((45, 30))


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    GREY.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def transparent(path):
    """Black ink whose opacity carries the picture."""
    Image.merge("RGBA", [Image.new("L", GREY.size)] * 3 + [GREY.point(lambda value: 255 - value)]).save(path)


SAVED = {
    "exif.png": turned,
    "exif.tiff": turned,
    "rgb.PNG": lambda path: GREY.convert("RGB").save(path),
    "palette.gif": lambda path: GREY.convert("P").save(path),
    "16-bit.png": lambda path: Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save(path),
    "16-bit.tif": lambda path: Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save(path),
    "alpha.png": transparent,
    "cmyk.tiff": lambda path: GREY.convert("CMYK").save(path),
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


def test_an_image_whose_range_is_unknown_is_refused_rather_than_blanked(tmp_path):
    GREY.convert("F").save(tmp_path / "a.tif")
    with pytest.raises(InputError, match="do not fit 0 to 1"):
        ImageFormat(20).read(tmp_path / "a.tif")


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
        read_table(tmp_path / "t.csv", ["label"]).texts("label", exact=True)

    for i, place in enumerate(["train/a", "val/b", "val/c", "test/d", f"train/{spellings[0]}", f"test/{spellings[1]}"]):
        shutil.copytree(photos / f"class{i:02}", tmp_path / place)
    with pytest.raises(InputError, match="share 1 class"):
        ImageFolder(tmp_path).setup("fit")

    shutil.move(tmp_path / "test" / spellings[1], tmp_path / "train")
    with pytest.raises(InputError, match="encoded in two ways"):
        ImageFolder(tmp_path / "train").setup("fit")


CLEAN = "label,x,y\n007,1.5,-2\nNA,1200.25,0.125\n"
VARIANTS = {
    "clean": CLEAN,
    "spreadsheet": "\ufeffLabel;X;Y\r\n007;1,5;-2\r\nNA;1.200,25;0,125\r\n;;\r\n",
    "titled": "Survey, 2024\n\nlabel\tx\ty\n\n007\t1.5\t\u22122\n NA \t 1 200.25\t1.25E-1\n",
    "quoted": '"y","label","x",\n"-2","007","1.5",\n".125","NA","1,200.25",\n',
    "wrapped": 'label,"x\n","\ny"\n007,1.5,-2,,\nNA,1200.25,0.125,,\n',
    "indexed": ",label,x,y\n0,007,1.5,-2\n,label,x,y\n1,NA,1200.25,0.125\n",
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_table_reads_as_the_clean_one(name, tmp_path):
    (tmp_path / "t.csv").write_bytes(VARIANTS[name].encode())
    table = read_table(tmp_path / "t.csv", ["label"])
    assert table.texts("label") == ["007", "NA"]
    assert len(table.other_columns("label")) == 2
    assert table.numbers(["x", "y"]).tolist() == [[1.5, -2], [1200.25, 0.125]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\n\nlabel,x\na,1\nb,\n", "row 5, column 'x' is empty"),
        ("label,x\na,1\nb,n/a\n", "row 3, column 'x' holds 'n/a'"),
        ("label,x\na,1\nb,inf\n", "row 3, column 'x' holds 'inf'"),
        ("label,x\na,1\n,2\n", "row 3, column 'label' is empty"),
        ("label;x\na;1,234\n", "row 2.*decimal mark"),
        ("label;x\na;1,5\nb;2.5\n", "decimal mark"),
        ("label,x\na,1\nb,1,5\n", "row 3 has more cells"),
        ("label,x\ncat,1\nCat,2\n", "both 'cat' and, in row 3, 'Cat'"),
        ("kind,x\na,1\n", "no column called 'label'.*kind"),
        ("label,x,X\na,1,2\n", "2 columns called 'x'"),
        ("label,x\ncaf\xe9,1\n", "not utf-8 text"),
        ("label,x\na,1\nb,2\nTotal,3\n", "row 4 looks like a row of totals"),
        ("label\tx\na\t1.200\nb\t950\n", "decimal mark"),
        ("label,x\n", "no rows"),
    ],
)
def test_a_faulty_or_ambiguous_table_names_the_cause(text, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode("latin1"))
    with pytest.raises(InputError, match=message):
        table = read_table(tmp_path / "t.csv", ["label"])
        table.texts("label")
        table.numbers(["x"])


def test_a_missing_value_in_a_table_of_one_column_is_not_taken_for_an_empty_row(tmp_path):
    pd.DataFrame({"x": [1, None, 3]}).to_parquet(tmp_path / "t.parquet")
    (tmp_path / "t.csv").write_text("x\n1\n\n3\n\n")
    for name in ("t.csv", "t.parquet"):
        with pytest.raises(InputError, match=r"column 'x' is empty \(1 such"):
            read_table(tmp_path / name, ["x"]).numbers(["x"])


def test_an_oversized_table_is_refused_unread(tmp_path):
    with open(tmp_path / "t.csv", "wb") as file:
        file.truncate(table_files.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit"):
        read_table(tmp_path / "t.csv", ["label"])


def test_regression_tasks_split_by_task_and_scale_by_training_rows_alone(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": np.repeat(range(15), 12), "x": random.normal(size=180)})
    frame["sales"] = 1000 * frame.shop + frame.x
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    data, parquet = (Table(tmp_path / name, task="shop", target="sales") for name in ("t.csv", "t.parquet"))
    assert data.tasks("test").fingerprint == parquet.tasks("test").fingerprint
    training = frame[frame.shop.astype(str).isin(data.tasks("train").classes)]
    assert data.format.mean == pytest.approx([training.x.mean(), training.sales.mean()])
    assert data.format.deviation[1] == pytest.approx(training.sales.std(ddof=0))
    episode = data.episode("test", 0)
    sales = torch.cat([episode.support_y, episode.query_y]) * data.format.deviation[1] + data.format.mean[1]
    [shop] = (sales / 1000).round().int().unique().tolist()
    assert str(shop) in data.tasks("test").classes
