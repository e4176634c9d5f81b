"""`predict` with no run, its report, and texts."""

import csv
import html.parser
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tifffile
import torch
from PIL import Image

from fewshot import Classifier, InputError
from fewshot.serving.report import Confusion

MARKUP = '<img src=x onerror="alert(1)">'


def rows(path):
    return list(csv.DictReader(Path(path).open(encoding="utf-8")))


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def folders(cli, photos, tiny_timm):
    for label, name in enumerate(["a", "b", MARKUP]):
        for i, image in enumerate(sorted((photos / f"class{label:02}").iterdir())):
            (folder := Path("support" if i < 6 else "query", name)).mkdir(parents=True, exist_ok=True)
            shutil.copy(image, folder / f"{label}{i}.png")


PREDICT = "predict --backbone test_resnet --query query --output out.csv --support"


def test_the_command_a_list_of_paths_a_saved_file_and_an_export_all_equal_the_class(cli, folders):
    cli(f"{PREDICT} support --top 3 --save saved")
    table, paths = rows("out.csv"), sorted(Path("support").glob("*/*"))
    assert ",".join(table[0]) == "path,label,confidence,familiarity,label_2,confidence_2,label_3,confidence_3"
    classifier, queries = (
        Classifier("test_resnet").fit(paths, [x.parent.name for x in paths]),
        [x["path"] for x in table],
    )
    chances = classifier.predict_proba(queries)
    assert [row["label_2"] for row in table] == classifier.classes_[chances.argsort(1)[:, 1]].tolist()
    assert [float(row["confidence"]) for row in table] == pytest.approx(chances.max(1), abs=1e-6)
    pd.DataFrame({"Path": [x.relative_to("support") for x in paths], "Label": [x.parent.name for x in paths]}).to_csv(
        "support/list.csv"
    )
    cli(f"{PREDICT} support/list.csv --top 3")
    assert rows("out.csv") == table
    shutil.rmtree("support")
    cli("predict --classifier saved --query query --output out.csv --top 3")
    assert rows("out.csv") == table
    cli("export --classifier saved --output model.pt2")
    pixels = torch.from_numpy(np.stack([classifier.fitted_.encoder.format.read(Path(path)) for path in queries])) / 255
    assert torch.export.load("model.pt2").module()(pixels).softmax(1).detach() == pytest.approx(chances, abs=1e-3)


def test_the_report_finds_a_mislabelled_example_scores_queries_and_keeps_text_as_text(cli, folders, capsys):
    shutil.move("support/a/00.png", "support/b/stray.png")
    cli(f"{PREDICT} support --report report")
    page, table = Page("report/index.html"), rows("out.csv")
    suspects = page.text.partition("look mislabelled")[2].partition("The next round")[0]
    assert "support/b/stray.png" in suspects and MARKUP in page.text
    right = sum(row["label"] == Path(row["path"]).parent.name for row in table)
    assert f"({right} of 6)" in page.text and f"({right} of 6)" in capsys.readouterr().out
    assert (
        min(table, key=lambda row: float(row["confidence"]))["path"] in page.text.partition("would teach the most")[2]
    )
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) > 6 and all(source.startswith("data:image/jpeg") for source in sources)
    Path("report/index.html").write_text("<p>mine")
    with pytest.raises(InputError, match="will not be overwritten"):
        cli(f"{PREDICT} support --report report")


def test_the_interval_is_wilsons():
    confusion = Confusion()
    confusion.counts.update({("a", "a"): 17, ("a", "b"): 3})
    assert confusion.interval() == pytest.approx(scipy.stats.binomtest(17, 20).proportion_ci(method="wilson"))


def test_copies_pages_skipped_files_and_split_trees(cli, folders, capsys):
    Image.open("support/a/00.png").save("support/b/again.bmp")
    Path("support/a/notes.pdf").touch()
    tifffile.imwrite(
        "query/stack.tif", np.stack([Image.open(f"support/{name}.png") for name in ("a/01", "b/11")]), photometric="rgb"
    )
    with pytest.warns(UserWarning, match="two classes.*\n.*00.png = support/b/again.bmp"):
        assert cli(f"{PREDICT} support") == 0
    assert "Skipped 1 file" in capsys.readouterr().err
    assert [(x["path"][-6:], x["label"]) for x in rows("out.csv")[-2:]] == [("page=1", "a"), ("page=2", "b")]
    for split in ("Train", "valid"):
        shutil.copytree("support", f"tree/{split}")
    with pytest.raises(InputError, match="--support tree/Train"):
        cli(f"{PREDICT} tree")


def test_a_table_is_classified_with_no_run_and_without_lightning(cli):
    Path("support.csv").write_text(
        "name,sky,cost,kind\n" + "".join(f"n{i},{'ab'[i % 2]},${i % 5},k{i % 2}\n" for i in range(20))
    )
    Path("query.csv").write_text("name,cost,sky\n=x,$1,B\n\n007,$900,a\n")
    line = "predict --support support.csv --label kind --query query.csv --output out.csv --id name --reject 0.1"
    code = f"import sys, fewshot.cli; fewshot.cli.run({line.split()}); assert 'lightning' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert [(row["row"], row["label"], row["name"]) for row in rows("out.csv")] == [
        ("1", "k1", "'=x"),
        ("3", "", "007"),
    ]


@pytest.fixture
def texts(cli):
    random = np.random.default_rng(0)
    words = [f"w{i % 15} w{i % 15} w{i % 15} w{random.integers(15, 100)} w{15 + i // 15}" for i in range(180)]
    pd.DataFrame({"Message": words, "intent": [f"i{i % 15}" for i in range(180)]}).to_csv("all.csv", index=False)
    Path("new.csv").write_text("message,note\nw3 w3 w3 w50 w16,\n,blank\nw7 w7 w7 w60 w17,\n")


def test_texts_are_labelled_as_sentence_transformers_embeds_them(cli, texts, tiny_bert, capsys):
    from sentence_transformers import SentenceTransformer

    status = cli(
        "predict --support all.csv --query new.csv --output out.csv --text message --label intent "
        f"--backbone {tiny_bert}"
    )
    assert status == 1 and "row 2" in capsys.readouterr().err
    table = rows("out.csv")
    assert [(row["row"], row["label"]) for row in table] == [("1", "i3"), ("3", "i7")]
    vectors = SentenceTransformer(tiny_bert).encode(
        ["w3 w3 w3 w50 w16", *pd.read_csv("all.csv").Message], normalize_embeddings=True
    )
    assert float(table[0]["familiarity"]) == pytest.approx((vectors[1:] @ vectors[0]).max(), abs=1e-5)


@pytest.mark.parametrize("method", ["protonet", "maml"])
def test_a_method_meta_trains_on_texts_and_then_labels_them(cli, texts, tiny_bert, method):
    data = f"--data.root all.csv --data.text message --data.label intent --data.backbone {tiny_bert}"
    cli(f"fit --preset text-{method} --run_dir run {data} --trainer.max_steps 2 --trainer.limit_val_batches 0")
    cli("test --run_dir run --data.test_episodes 10 --output result.json")
    assert json.loads(Path("result.json").read_text())["accuracy"]["mean"] > 0.8
    cli("predict --run_dir run --support all.csv --query new.csv --output out.csv")
    assert [row["label"] for row in rows("out.csv")] == ["i3", "i7"]
