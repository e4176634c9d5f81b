"""From a pool with no labels to an exported classifier."""

import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from playwright.sync_api import Error, sync_playwright
from tokenizers import Tokenizer

import fewshot
from datamodules import InputError
from tests.helpers import require_model

pytestmark = pytest.mark.filterwarnings("ignore")
HOSTILE = '=1+1 </script><img src=x onerror="document.title=1">, "w1"\nw2'


def blobs(count, classes=6, seed=0):
    random = np.random.default_rng(seed)
    labels = random.choice(classes, count, p=(shares := 0.6 ** np.arange(classes)) / shares.sum())
    points = 4 * np.random.default_rng(1).normal(size=(classes, 5))[labels] + random.normal(size=(count, 5))
    frame = pd.DataFrame(points.round(3), columns=list("abcde"))
    return frame.assign(note=np.where(points[:, 0] > 0, "-x", "=y"), label=[f"k{label}" for label in labels])


def fill(path, pool):
    chosen = pd.read_csv(path)
    chosen["label"] = chosen[["a", "b"]].merge(pool.drop_duplicates(), how="left").label
    chosen.to_csv(path, index=False)
    return chosen


def test_rounds_find_every_class_repeat_nothing_and_report_on_the_audit(cli, capsys):
    pool = pd.concat([blobs(600)] * 2, ignore_index=True)
    pool.drop(columns="label").to_csv("pool.csv", index=False, sep=";", decimal=",")
    cli("suggest --query pool.csv --count 16 --output 1.csv")
    assert pd.read_csv("1.csv").columns.tolist() == [*pool.columns, "suggested_as"]
    pool.drop(columns="label").to_csv("pool.csv", index=False)
    cli("suggest --query pool.csv --count 16 --output 1.csv")
    first = fill("1.csv", pool)
    assert first.label.nunique() == 6
    cli("suggest --query pool.csv --support 1.csv --count 40 --output 2.csv")
    second = fill("2.csv", pool)
    assert not (both := pd.concat([first, second])).duplicated(["a", "b"]).any() and len(both) == 56
    second.loc[:1, "label"] = ""
    second.to_excel("2.xlsx", index=False)
    capsys.readouterr()
    cli("predict --support 1.csv --support 2.xlsx --query pool.csv --output out.csv")
    said, audit = capsys.readouterr().out, (pd.concat([first, second[2:]]).suggested_as == "random").sum()
    assert "Passed over 2 row(s)" in said and f"of {audit})" in said and "suggested_as" not in said
    assert "category, 2 value(s)" in said and (pd.read_csv("out.csv").label == pool.label).mean() > 0.97


def test_a_partly_labelled_sheet_is_its_own_support_and_a_saved_classifier_takes_more(cli):
    pool = blobs(200)
    pool.assign(label=pool.label.where(pool.label.isin(["k0", "k1"]) & (pool.index < 30), "")).to_csv(
        "sheet.csv", index=False
    )
    cli("suggest --query sheet.csv --count 12 --output next.csv")
    assert set(fill("next.csv", pool).label) >= {"k2", "k3", "k4"}
    cli("predict --support sheet.csv --save two.classifier")
    cli("predict --classifier two.classifier --support next.csv --query sheet.csv --output out.csv --save m")
    assert (pd.read_csv("out.csv").label == pool.label).mean() > 0.9
    assert fewshot.Classifier.load("m").predict(pool).tolist() == pd.read_csv("out.csv").label.tolist()


def test_priors_move_the_odds_by_bayes_rule_and_an_uneven_support_set_is_told(cli, capsys):
    pool = pd.DataFrame({"x": np.random.default_rng(0).normal(size=200), "label": ["a"] * 180 + ["b, c"] * 20})
    pool.to_csv("s.csv", index=False)

    def odds(option):
        cli(f"predict --support s.csv --query s.csv --output out.csv {option}")
        out = pd.read_csv("out.csv")
        return (share := np.where(out.label == "a", out.confidence, 1 - out.confidence)) / (1 - share)

    equal = odds("")
    assert "assumed to be equally common" in capsys.readouterr().out
    assert odds("--priors support") == pytest.approx(9 * equal, rel=1e-3)
    assert odds("--priors 'b, c=20%'") == pytest.approx(4 * equal, rel=1e-3)
    with pytest.raises(InputError, match="'z', which is none of the classes"):
        odds("--priors a=0.9,z=0.1")


def test_a_number_is_predicted_with_no_run_saved_and_exported(cli):
    pool = blobs(540).drop(columns="label")
    pool["cost"] = 1000 + 30 * pool.a - 20 * pool.b + np.random.default_rng(2).normal(0, 10, 540)
    pool[:40].assign(cost=["n/a", *pool.cost[1:40]]).to_csv("s.csv", index=False)
    pool[40:].drop(columns="cost").to_csv("q.csv", index=False)
    cli("predict --support s.csv --target cost --save r.model")
    cli("predict --classifier r.model --query q.csv --output out.csv")
    out, regressor = pd.read_csv("out.csv"), fewshot.Regressor().fit(pool[1:40], pool.cost[1:40])
    assert out[["lower", "upper"]].values == pytest.approx(regressor.predict_interval(pool[40:]))
    assert 0.83 < pool.cost[40:].between(out.lower.values, out.upper.values).mean() < 0.98
    assert (out.prediction - pool.cost[40:].values).std() < 13
    cli("export --classifier r.model --output r.onnx")
    [values] = onnxruntime.InferenceSession("r.onnx").run(None, {"inputs": regressor.values_of(pool[40:]).astype("f4")})
    assert values[:, 0] == pytest.approx(out.prediction.values, rel=1e-4)


def sentences(count, seed=0):
    """A text has the words of its tags, among others."""
    random = np.random.default_rng(seed)
    flags = random.random((count, 3)) < 0.4
    texts = [
        " ".join([*(f"w{tag} " * 3 for tag in np.flatnonzero(row)), f"w{10 + i % 90}"]) for i, row in enumerate(flags)
    ]
    return pd.DataFrame({"text": texts, "label": [";".join(np.array(list("pqr"))[row]) or ";" for row in flags]})


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its ONNX exporter cannot convert a text model")
def test_tags_are_read_and_written_joined_and_texts_export_with_their_tokeniser(cli, tiny_bert):
    sentences(90).to_csv("s.csv", index=False), (queries := sentences(40, 1)).to_csv("q.csv", index=False)
    for tags in ("--tags ';'", "--exact_labels"):
        given = f"--support s.csv --text text --backbone {tiny_bert} {tags}"
        cli(f"predict {given} --query q.csv --output out.csv"), cli(f"export {given} --output m.onnx")
        out, session = pd.read_csv("out.csv", dtype={"label": str}).fillna(""), onnxruntime.InferenceSession("m.onnx")
        found = [set(label.split(";")) - {""} for label in out.label]
        assert (
            np.mean([own == set(label.split(";")) - {""} for own, label in zip(found, queries.label, strict=True)])
            > 0.8
        )
        about = json.loads(session.get_modelmeta().custom_metadata_map["fewshot.json"])
        tokens = Tokenizer.from_str(about["preprocessing"]["tokenizer"]).encode_batch(queries.text.tolist())
        inputs = {"input_ids": [x.ids for x in tokens], "attention_mask": [x.attention_mask for x in tokens]}
        logits, familiarity = session.run(["logits", "familiarity"], inputs)
        assert familiarity == pytest.approx(out.familiarity.values, abs=1e-4)
        if "threshold" in about:
            assert [
                set(np.array(about["classes"])[row]) for row in 1 / (1 + np.exp(-logits)) >= about["threshold"]
            ] == found
        else:
            assert np.array(about["classes"])[logits.argmax(1)].tolist() == out.label.tolist()


def test_a_text_beside_other_columns_uses_both(cli, tiny_bert):
    random = np.random.default_rng(0)
    word, size = random.integers(2, size=(2, 200))
    frame = pd.DataFrame(
        {"text": [f"w{w} w{w} w{10 + i % 80}" for i, w in enumerate(word)], "size": size + random.normal(0, 0.1, 200)}
    )
    frame.assign(label=[f"k{a}{b}" for a, b in zip(word, size, strict=True)]).to_csv("all.csv", index=False)
    (every := pd.read_csv("all.csv"))[:60].to_csv("s.csv", index=False)
    cli(f"predict --support s.csv --text text --features size --backbone {tiny_bert} --save m")
    cli("predict --classifier m --query all.csv --output out.csv")
    assert (pd.read_csv("out.csv").label == every.label).mean() > 0.95
    classifier = fewshot.Classifier(tiny_bert, text="text").fit(frame[:60], every.label[:60])
    assert classifier.predict_proba(frame).max(1) == pytest.approx(pd.read_csv("out.csv").confidence.values, abs=1e-5)


def test_names_label_texts_with_no_example_help_one_and_are_dropped_if_they_mislead(cli, real_data):
    require_model("sentence-transformers/all-MiniLM-L6-v2")
    texts = pd.read_csv(real_data / "banking77/test.csv")
    classes = sorted(set(texts.category))[::4]
    support, queries = (texts[texts.category.isin(classes)].groupby("category").nth[rows] for rows in (0, slice(1, 16)))
    Path("names.txt").write_text("\n".join(classes)), queries.to_csv("q.csv", index=False)
    cli("predict --classes names.txt --query q.csv --text text --output out.csv")
    alone = (pd.read_csv("out.csv").label == queries.category.values).mean()

    def accuracy(names, **options):
        classifier = fewshot.Classifier(**options).fit(support.text, support.category.map(names))
        return classifier.score(queries.text, queries.category.map(names))

    true, shifted = dict(zip(classes, classes, strict=True)), dict(zip(classes, np.roll(classes, 7), strict=True))
    plain = accuracy(true, use_names=False)
    assert alone > 0.7 and accuracy(true) > max(alone, plain + 0.05) and accuracy(shifted) == plain


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        try:
            yield playwright.chromium.launch(executable_path=shutil.which("chromium"))
        except Error:
            pytest.skip("Chromium is not installed")


def test_the_page_takes_labels_by_keyboard_keeps_them_and_feeds_the_next_round(cli, tiny_bert, browser, capsys):
    examples = [(f"w{i % 3} w{i % 3} w{10 + i}", "=<b>" if i % 3 == 0 else "pq"[i % 3 - 1]) for i in range(30)]
    examples[1] = examples[1][0], "q"
    pd.DataFrame(examples, columns=["text", "label"]).to_csv("s.csv", index=False)
    pd.DataFrame({"text": [HOSTILE, "w0 w0 w70", "w9 w8 w7"]}).to_csv("q.csv", index=False)
    cli(
        f"predict --support s.csv --query q.csv --text text --backbone {tiny_bert} --output out.csv --report r --save m"
    )
    page = browser.new_page(viewport={"width": 320, "height": 600})
    page.goto(Path("r/index.html").absolute().as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 320 and page.title().startswith("How good")
    cards = page.locator("#next ~ .sheet").first.locator(".card")
    cards.filter(has_text="</script>").locator("input").focus()
    page.keyboard.type("brand new\n")
    cards.filter(has_text="w0 w0 w70").focus(), page.keyboard.press("1")
    page.locator("#suspects ~ .sheet .card").filter(has_text="w1 w1 w11").locator('button[value="p"]').click()
    page.reload()
    assert page.get_by_role("status").inner_text() == "3 labelled"
    with page.expect_download() as download:
        cards.first.focus(), page.keyboard.press("d")
    download.value.save_as(name := download.value.suggested_filename)
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        rows = {row["text"]: row["label"] for row in csv.DictReader(file)}
    assert rows == {f"'{HOSTILE}": "brand new", "w0 w0 w70": "'=<b>", "w1 w1 w11": "p"}
    assert cli(shlex.join(shlex.split(page.locator("#command").inner_text())[1:])) == 0
    fitted = (classifier := fewshot.Classifier.load("m")).fitted_
    labels = dict(zip(fitted.names, classifier.classes_[fitted.y], strict=True))
    assert (labels[HOSTILE], labels["w0 w0 w70"], labels["w1 w1 w11"], len(fitted.y)) == ("brand new", "=<b>", "p", 32)


def test_a_page_of_many_wide_rows_and_classes_is_small_and_has_every_class(cli, browser, monkeypatch):
    monkeypatch.setattr("fewshot.serving.page._BYTES_OF_CARDS", 300_000)
    random = np.random.default_rng(0)
    frame = (
        pd.DataFrame(random.normal(size=(300, 12)).repeat(3, 0) + random.normal(0, 0.7, (900, 12)))
        .round(3)
        .add_prefix("c")
    )
    frame.assign(label=[f"k{i // 3}" for i in range(900)]).to_csv("s.csv", index=False)
    (frame + 0.5).round(3).to_csv("q.csv", index=False)
    cli("predict --support s.csv --query q.csv --output out.csv --report r")
    page = browser.new_page()
    page.goto((path := Path("r/index.html").absolute()).as_uri())
    assert page.locator("#by-class ~ .row").count() == 300 and path.stat().st_size < 450_000
    row = int(page.locator(".card .input").first.inner_text().removeprefix("row "))
    assert float(page.locator(".card dd").first.inner_text()) == pytest.approx(frame.c0[row - 1] + 0.5)


def test_a_correction_replaces_one_row_and_the_label_stays_no_feature(cli, capsys):
    random = np.random.default_rng(0)
    noise = pd.DataFrame(
        {
            "plan": random.choice(["a", "b"], 60),
            "shop": random.choice(["x", "y"], 60),
            "label": random.integers(2, size=60),
        }
    )
    noise.to_csv("s.csv", index=False)
    noise[:1].assign(label=1 - noise.label[0], suggested_as=f"corrected from {noise.label[0]}").to_csv(
        "round-3.csv", index=False
    )
    cli("predict --support s.csv --support round-3.csv --query s.csv --output out.csv --report r")
    assert (
        "replace 1 earlier" in capsys.readouterr().out and "--support round-4.csv" in Path("r/index.html").read_text()
    )
    assert (pd.read_csv("out.csv").label == noise.label).mean() < 0.75


def test_an_example_that_is_added_again_counts_once_with_its_new_label(cli):
    pool = blobs(40).drop(columns="note")
    fewshot.Classifier().fit(pool.drop(columns="label"), pool.label == "k0").save("m")
    pool[:3].assign(label=False).to_csv("again.csv", index=False)
    cli("predict --classifier m --support again.csv --save more")
    y = fewshot.Classifier.load("more").fitted_.y
    assert len(y) == 40 and y.sum() == (pool.label[3:] == "k0").sum() < (pool.label == "k0").sum()


def test_a_pool_in_another_encoding_or_with_decimal_commas_makes_the_round_trip(cli, capsys):
    Path("eu.csv").write_text("w;h\n" + "".join(f"{i % 7},{i % 9};{i % 5},{i % 3}\n" for i in range(40)))
    cli("suggest --query eu.csv --count 4 --output eu-next.csv")
    assert pd.read_csv("eu-next.csv").columns.tolist() == ["w", "h", "label", "suggested_as"]
    blobs(40).drop(columns="label").assign(note=["Köln", "Zürich"] * 20).to_csv(
        "pool.csv", index=False, encoding="cp1252"
    )
    cli("suggest --query pool.csv --encoding cp1252 --count 8 --output next.csv")
    (chosen := pd.read_csv("next.csv")).assign(label=chosen.note).to_csv("next.csv", index=False, encoding="utf-8-sig")
    cli("predict --support next.csv --query pool.csv --encoding cp1252 --output out.csv")
    assert set(pd.read_csv("out.csv").label) == {"Köln", "Zürich"} and Path("next.csv").read_bytes()[0] == 0xEF


def test_a_name_in_another_spelling_is_the_same_class(tiny_bert):
    names = {"card arrival": "w1", "Money back": "w2", "other": ""}
    classifier = fewshot.Classifier(tiny_bert, classes=names).fit(["w1", "w2"], ["card_arrival", "money_back"])
    assert classifier.classes_.tolist() == ["card_arrival", "money_back", "other"]


def test_a_month_is_a_feature_of_a_regression_and_a_number_given_after_sorting_is_not():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"n": range(1, 25), "promo": random.normal(size=24)})
    sales = 100 + 5 * frame.n.to_numpy() + random.normal(0, 10, 24)
    used = [fewshot.Regressor().fit(frame, y).columns_used() for y in (sales, np.sort(sales), random.normal(size=24))]
    assert used == [["n", "promo"], ["promo"], ["promo"]]
