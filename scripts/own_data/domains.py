"""Unlike kinds of data, on which `fewshot.Classifier` is chosen and scored. Each gives inputs and their labels."""

import csv
import gzip
import io
import json
import tarfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import font_manager, get_data_path
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps
from sklearn.datasets import load_digits

Domain = tuple[list[Any], list[str]]
FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist.


def some(pairs: Iterable[tuple[Any, str]], classes: int, each: int) -> Domain:
    """A fixed random choice of classes, and of examples of each."""
    members, chance = defaultdict(list), np.random.default_rng(0)
    for x, label in pairs:
        members[label].append(x)
    names = chance.permutation(sorted(name for name in members if len(members[name]) >= each))[:classes]
    chosen = [(members[name][i], str(name)) for name in names for i in chance.permutation(len(members[name]))[:each]]
    return [x for x, _ in chosen], [name for _, name in chosen]


def _opened(domain: Domain) -> Domain:
    return [Image.open(io.BytesIO(data)).convert("RGB") for data in domain[0]], domain[1]


def omniglot(root: Path, part: str, level: int, classes: int, each: int) -> Domain:
    """The classes are alphabets at level 2, and characters at level 3."""
    with zipfile.ZipFile(root / "omniglot" / f"images_{part}.zip") as archive:
        names = (name for name in archive.namelist() if name.endswith(".png"))
        files, labels = some(((name, "/".join(name.split("/")[1:level])) for name in names), classes, each)
        return _opened((list(map(archive.read, files)), labels))


def photographs(root: Path, split: str, each: int = 30) -> Domain:
    with tarfile.open(root / "mini-imagenet" / f"{split}.tar.xz") as archive:
        files = ((archive.extractfile(x).read(), x.name.split("/")[-2]) for x in archive if x.isfile())  # type: ignore[union-attr]
        return _opened(some(files, 20, each))


def faults(root: Path) -> Domain:
    """What is wrong with a photograph, whatever it shows: most of what the backbone sees is beside the point."""
    chance = np.random.default_rng(0)

    def marked(image: Image.Image, shape: str) -> Image.Image:
        pen = ImageDraw.Draw(image := image.copy())
        for x, y, a, b in chance.integers(0, 84, (5, 4)).tolist():
            pen.line((x, y, a, b), "white") if shape == "line" else pen.ellipse((x, y, x + 6, y + 6), "black")
        return image

    def noisy(image: Image.Image) -> Image.Image:
        return Image.fromarray((np.asarray(image) + chance.normal(0, 25, (84, 84, 3))).clip(0, 255).astype(np.uint8))

    kinds: dict[str, Callable[[Image.Image], Image.Image]] = {
        "sound": lambda x: x,
        "blurred": lambda x: x.filter(ImageFilter.GaussianBlur(1.5)),
        "noisy": noisy,
        "scratched": lambda x: marked(x, "line"),
        "spotted": lambda x: marked(x, "spot"),
        "blocky": lambda x: x.resize((28, 28)).resize((84, 84), Image.Resampling.NEAREST),
        "faded": lambda x: ImageEnhance.Contrast(x).enhance(0.3),
        "solarised": ImageOps.solarize,
    }
    images, labels = photographs(root, "val", 20)[0], list(kinds) * 40
    return [kinds[name](images[i]) for i, name in zip(chance.permutation(320), labels, strict=True)], labels


def typefaces(root: Path) -> Domain:
    """Random words in the text fonts that come with Matplotlib."""
    paths = sorted(font_manager.findSystemFonts([get_data_path()]))
    wanted = ("DejaVuSans", "DejaVuSerif", "STIXGeneral", "cmr10", "cmss10", "cmtt10", "cmb10")
    fonts = [path for path in paths if Path(path).stem.startswith(wanted) and "Display" not in path][::2]
    words = [
        word for word, _ in Counter(" ".join(banking(root, "train")[0]).split()).most_common(600) if word.isalpha()
    ]
    chance, images = np.random.default_rng(0), []
    for path in fonts * 30:
        image, font = Image.new("RGB", (224, 224), "white"), ImageFont.truetype(path, int(chance.integers(26, 40)))
        ImageDraw.Draw(image).multiline_text((8, 8), "\n".join(chance.choice(words, 5)), "black", font)
        images.append(image)
    return images, [Path(path).stem for path in fonts] * 30


def digits() -> Domain:
    data = load_digits()
    return some(zip((data.images * 15.9).astype(np.uint8), map(str, data.target), strict=True), 10, 40)


def clothes() -> Domain:
    images, labels = (gzip.decompress(next(FASHION.glob(f"t10k-{x}-*")).read_bytes()) for x in ("images", "labels"))
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
    return some(zip(pixels, map(str, labels[8:]), strict=True), 10, 40)


def banking(root: Path, name: str) -> Domain:
    with (root / "banking77" / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["category"] for row in rows]


def clinc(root: Path, split: str) -> Domain:
    pairs = json.loads((root / "clinc150" / "data_full.json").read_bytes())[split]
    return [text for text, _ in pairs], [intent for _, intent in pairs]


def _sampled(domain: Domain, classes: int, each: int) -> Domain:
    return some(zip(*domain, strict=True), classes, each)


RESNET, E5 = "resnet18.a1_in1k", "intfloat/e5-small-v2"
#: Each domain's backbone (`None` for the default) and its loader. Settings are chosen on the first group alone.
VALIDATION: dict[str, tuple[str | None, Callable[[Path], Domain]]] = {
    "Banking77": (None, lambda root: _sampled(banking(root, "train"), 77, 30)),
    "Banking77, E5": (E5, lambda root: _sampled(banking(root, "train"), 77, 30)),
    "Photographs": (None, lambda root: photographs(root, "val")),
    "Faults": (None, faults),
    "Digits": (None, lambda root: digits()),
    "Characters": (None, lambda root: omniglot(root, "background", 3, 30, 20)),
    "Characters, ResNet-18": (RESNET, lambda root: omniglot(root, "background", 3, 200, 12)),
    "Alphabets, ResNet-18": (RESNET, lambda root: omniglot(root, "background", 2, 20, 30)),
}
TEST: dict[str, tuple[str | None, Callable[[Path], Domain]]] = {
    "CLINC150": (None, lambda root: clinc(root, "test")),
    "Other photographs": (None, lambda root: photographs(root, "test")),
    "Clothes": (None, lambda root: clothes()),
    "Typefaces": (None, typefaces),
    "Other alphabets": (None, lambda root: omniglot(root, "evaluation", 2, 15, 30)),
    "Other characters, ResNet-18": (RESNET, lambda root: omniglot(root, "evaluation", 3, 200, 20)),
}


def kind_of(name: str) -> str:
    return "text" if name.startswith(("Banking77", "CLINC150")) else "image"
