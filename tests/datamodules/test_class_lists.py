"""A benchmark's split from its lists of classes."""

import json

import pytest

import datamodules

SPLIT = {"train": ["class03", "class07", "class11"], "val": ["class00", "class01"], "test": ["class09", "class14"]}
FORMS = {
    "lines.txt": lambda names: "\n".join(names),
    "windows.TXT": lambda names: "\ufeff" + "".join(f" {name.upper()} \r\n\r\n" for name in reversed(names)),
    "parents.csv": lambda names: "".join(f"{name},n0{i % 2}\n" for i, name in enumerate(names)),
    "images.csv": lambda names: "filename,label\n" + "".join(f"{i}.png,{name}\n" for name in names for i in (0, 1)),
    "quoted.csv": lambda names: '"id";"class_name"\n' + "".join(f'"{i}";"{name}"\n' for i, name in enumerate(names)),
    "easyfsl.json": lambda names: json.dumps(
        {"class_names": [f"bird {name}" for name in names], "class_roots": [f"./data/CUB/{name}" for name in names]}
    ),
}


def folder(photos, tmp_path, form="lines.txt", **changes):
    for split, names in (SPLIT | changes).items():
        (tmp_path / f"{split}.{form.split('.')[1]}").write_bytes(FORMS[form](names).encode())
    return datamodules.ImageFolder(photos, classes=tmp_path, size=16, ways=2)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_listed_split(photos, tmp_path, form):
    (root := tmp_path / "images").mkdir()
    for path in photos.iterdir():
        (root / path.name).symlink_to(path)
    (root / "empty and unlisted").mkdir()
    data = folder(root, tmp_path, form)
    assert {split: list(data.tasks(split).classes) for split in SPLIT} == SPLIT
    assert len(data.tasks("train").items) == 7 * 8, "the other classes are not read"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"val": ["class00", "class03"]}, "train and val lists .* share 1"),
        ({"test": ["class99", "class09", "class14"]}, "no folder .* 'class99'"),
        ({"test": []}, "lists no class"),
        ({"validation": ["class02"]}, "one val.txt"),
    ],
)
def test_a_faulty_list_is_refused(photos, tmp_path, changes, message):
    with pytest.raises(datamodules.InputError, match=message):
        folder(photos, tmp_path, **changes).tasks("train")
