"""A table's rows get the same right answer from a file, a frame and an export."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from fewshot import Classifier, InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PREDICT = "predict --support support.csv --query query.csv --output out.csv"
WORDS = ["id", "NO", "index", "serial", "class_size", "order_num", "key", "time", "path", "row", "code", "Date"]


def measured(each, seed, gap=1.5, count=3):
    """Sorted by class, of which `size` alone says anything."""
    random, y = np.random.default_rng(seed), np.repeat(range(count), each)
    frame = pd.DataFrame({"size": random.normal(gap * y), "noise": random.normal(size=len(y))}).round(3)
    return frame, np.array([f"c{label}" for label in y])


def mixed(rows, seed):
    random, y = np.random.default_rng(seed), np.arange(rows) % 3
    columns = {
        "rate": np.where(random.random(rows) < 0.1, np.nan, random.normal(3 * y).round(2)),
        "grams": random.normal(4000 + 300 * y, 400).round().astype(int),
        "town": pd.Categorical(random.choice([f"t{i}" for i in range(rows // 8)], rows)),
        "floor": pd.array(np.where(random.random(rows) < 0.1, None, random.integers(1, 4, rows)), "Int64"),
        "seen": pd.Timestamp("2024") + pd.to_timedelta(random.integers(0, 700, rows), "D"),
        "paid": random.random(rows) < 0.3 * y,
    }
    return pd.DataFrame(columns), np.array([f"c{label}" for label in y])


def write(support, labels, query):
    support.assign(label=labels).to_csv("support.csv", index=False)
    query.to_csv("query.csv", index=False)


@pytest.mark.parametrize("seed", range(12))
def test_units_names_and_order_never_matter(seed):
    random = np.random.default_rng(seed)
    (support, y), (query, _) = mixed(int(random.choice([24, 90, 400])), seed), mixed(50, seed + 100)
    expected = Classifier().fit(support, y).predict_proba(query)
    scales, shifts = 10.0 ** random.integers(-6, 7, 2) * random.choice([-1, 1, 2.54], 2), random.normal(0, 100, 2)
    names = dict(zip(support.columns, random.permutation(WORDS), strict=False))

    def restated(frame):
        frame[["rate", "grams"]] = (frame[["rate", "grams"]] + shifts) * scales
        return frame.rename(columns=names).sample(frac=1, axis=1, random_state=random.integers(99))

    assert Classifier().fit(restated(support), y).predict_proba(restated(query)) == pytest.approx(expected, abs=1e-3)


def test_the_command_pandas_polars_a_saved_file_and_an_export_agree(cli, capsys):
    (support, y), (query, truth) = mixed(90, 0), mixed(90, 1)
    write(support.assign(ref=range(90)), y, query)
    cli(f"{PREDICT} --categories floor --save saved")
    said, table = " ".join(capsys.readouterr().out.split()), pd.read_csv("out.csv")
    assert "rate number, with missing values" in said and "seen date" in said and "ref left out: its values" in said
    assert (table.label == truth).mean() > 0.7
    for convert in (pd.DataFrame, pl.from_pandas):
        for classifier in (Classifier(categories=["floor"]).fit(convert(support), y), Classifier.load("saved")):
            assert classifier.predict(convert(query)).tolist() == table.label.tolist()
            assert classifier.predict_proba(convert(query)).max(1) == pytest.approx(table.confidence, abs=1e-6)
    cli("export --classifier saved --output model.pt2")
    program = torch.export.load("model.pt2", extra_files=(extra := {"fewshot.json": ""}))
    record = json.loads(extra["fewshot.json"], parse_constant=pytest.fail)
    logits = program.module()(torch.from_numpy(classifier.values_of(query)).to(getattr(torch, record["dtype"])))
    assert logits.softmax(1).amax(1) == pytest.approx(table.confidence, abs=1e-3)


def test_a_whole_numbered_category_keeps_its_values_beside_a_gap():
    support = pd.DataFrame({"ward": [1, 2] * 10 + [None]})
    classifier = Classifier(categories=["ward"]).fit(support, [*"ab" * 10, "a"])
    assert classifier.predict(pd.DataFrame({"ward": [2, 1]})).tolist() == ["b", "a"]


def issued(kind, count, random):
    steps = {"counter": np.ones(count, int), "gappy": random.integers(1, 9, count)}
    numbers = steps.get(kind, random.geometric(0.02, count)).cumsum()
    return pd.Timestamp("2025") + pd.to_timedelta(numbers, "min") if kind == "timestamp" else 70_000 + numbers


@pytest.mark.parametrize("each", [4, 30, 3400])
@pytest.mark.parametrize("kind", ["counter", "gappy", "arrivals", "timestamp"])
def test_numbers_issued_class_by_class_are_never_used(kind, each):
    random = np.random.default_rng(each)
    (support, y), (query, _) = measured(each, 0), measured(30, 1)
    numbers, order = issued(kind, 3 * each + 90, random), random.permutation(3 * each)
    expected = Classifier().fit(support.iloc[order], y[order]).predict(query)
    support, query = support.assign(ticket=numbers[:-90]), query.assign(ticket=random.permutation(numbers[-90:]))
    classifier = Classifier().fit(support.iloc[order], y[order])
    if "ticket" in classifier.columns_used():
        assert kind != "counter"
        with pytest.raises(InputError, match=r"'ticket'.*--ignore.*--keep"):
            classifier.predict(query)
        classifier = Classifier(ignore=["ticket"]).fit(support.iloc[order], y[order])
    assert classifier.predict(query).tolist() == expected.tolist()


@pytest.mark.parametrize("queries", [2, 90])
@pytest.mark.parametrize("column", ["orders", "sessions", "arrivals", "batches", "vast"])
def test_other_numbers_that_follow_the_classes_are_left_out_or_named(column, queries):
    (support, y), (query, _), rows = measured(20, 0), measured(30, 1), np.arange(150)
    numbers = {
        "orders": 5000 + rows // 2,
        "sessions": 1.7e9 + 86_400 * (rows // 20) + np.random.default_rng(0).uniform(0, 600, 150).round(3),
        "arrivals": np.random.default_rng(0).geometric(0.02, 150).cumsum(),
        "batches": rows // 20,
        "vast": 10**17 + rows,
    }[column]
    classifier = Classifier().fit(support.assign(n=numbers[:60]), y)
    if "n" in classifier.columns_used() and (queries > 2 or column != "sessions"):
        with pytest.raises(InputError, match=r"'n'.*--ignore"):
            classifier.predict(query.assign(n=numbers[60:])[:queries])


def test_rows_drawn_from_a_numbered_table_do_not_use_their_numbers(cli, capsys):
    frame, y = measured(60, 0, gap=0)
    chosen = np.random.default_rng(0).random(180) < 0.12
    frame["rownames"] = range(180)
    write(frame[chosen], y[chosen], frame[~chosen])
    assert cli(PREDICT) == 0 and "rownames  left out" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"'rownames'.*never repeat"):
        Classifier().fit(frame[chosen], y[chosen]).predict(frame[~chosen])


def test_a_measurement_that_looks_like_a_counter_is_never_dropped_in_silence(cli):
    ages, noise = np.arange(20, 80), np.random.default_rng(0).normal(size=60)
    support, labels = pd.DataFrame({"age": ages, "x": noise}), np.where(ages < 50, "young", "old")
    write(support, labels, pd.DataFrame({"age": [71, 25, 33, 64, 58, 41], "x": 0}))
    with pytest.raises(InputError, match=r"'age' tells the classes apart.*--keep"):
        cli(PREDICT)
    write(support, labels, pd.DataFrame({"age": [71, 25, 71, 64, 25, 41], "x": 0}))
    assert cli(PREDICT) == 0 and pd.read_csv("out.csv").label.tolist() == [
        *np.where([1, 0, 1, 1, 0, 0], "old", "young")
    ]
    assert Classifier().fit([[0, 0], [1, 1]], [0, 1]).predict([[1, 1]]).tolist() == [1]


def test_durations_far_dates_and_odd_columns_of_a_frame_read_as_in_its_file(cli):
    random, y = np.random.default_rng(0), np.arange(30) % 2
    frame = pd.DataFrame(
        {
            "took": pd.to_timedelta(random.normal(80_000 + 20_000 * y, 3000).round(), "s"),
            "at": [f"{hour}:05" for hour in random.integers(8, 18, 30)],
            "until": random.choice(["2024-05-06", "2031-01-01", "2200-12-31"], 30),
            "sparse": pd.arrays.SparseArray(random.integers(3, size=30)),
            "mixed": pd.Categorical([1, "a", "b"] * 10),
            "label": y,
        }
    )
    classifier = Classifier().fit(frame[:20], frame.label[:20])
    write(frame[:20], y[:20], frame[20:])
    cli(PREDICT)
    assert classifier.columns_used() == list(frame)[:-1] and classifier.score(frame[20:], y[20:]) == 1
    assert classifier.predict_proba(frame[20:]).max(1) == pytest.approx(pd.read_csv("out.csv").confidence, abs=1e-6)


def test_queries_unlike_all_examples_are_pointed_out(cli, capsys):
    support, y = measured(10, 0)
    write(support, y, support + 50)
    assert cli(PREDICT) == 0 and "30 of 30 queries are further from the examples" in capsys.readouterr().out


def test_ratings_that_were_pasted_again_do_not_flatter_the_accuracy():
    x, y = np.random.default_rng(0).integers(1, 6, (45, 4)), np.arange(45) % 3
    assert Classifier().fit(np.r_[x, x, x[1:]], np.r_[y, y, y[1:]]).held_out_accuracy_ < 0.55


def test_a_counter_does_not_flatter_the_accuracy_in_a_matrix_or_with_one_late_row():
    frame, y = measured(40, 0, gap=0, count=4)
    frame["n"] = np.r_[999, 1:160]
    assert all(Classifier().fit(x, y).held_out_accuracy_ < 0.4 for x in (frame, frame.to_numpy()))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("mean", "step", "spread"), [(40_000, 15_000, 4000), (30, 15, 4), (3500, 900, 250)])
def test_whole_measurements_simply_work_even_in_sorted_order(mean, step, spread, seed, cli):
    random, y = np.random.default_rng(seed), np.arange(45) % 3
    support, query = (pd.DataFrame({"NO": random.normal(mean + step * y, spread).round().astype(int)}) for _ in "sq")
    order = support.NO.argsort()
    write(support.iloc[order], y[order], query)
    assert cli(PREDICT) == 0 and (pd.read_csv("out.csv").label == y).mean() > 0.8


def test_a_bare_matrix_keeps_an_embeddings_scales_and_standardises_measurements():
    random, y = np.random.default_rng(0), np.arange(260) % 2
    x = np.c_[random.normal(2 * y[:, None], size=(260, 4)), random.normal(0, 0.15, (260, 150))]
    assert Classifier(inputs="embedding").fit(x[:6], y[:6]).score(x[60:], y[60:]) > 0.9
    assert Classifier(inputs="features").fit(x[:6], y[:6]).score(x[60:], y[60:]) < 0.9
    x[:, :4] /= 1000
    assert Classifier().fit(x[:60], y[:60]).score(x[60:], y[60:]) > 0.8


@pytest.mark.parametrize("jitter", [0, 0.01])
def test_copies_and_near_copies_are_held_out_together(jitter):
    random, y = np.random.default_rng(0), np.arange(45) % 3
    x, queries = random.normal(size=(45, 6)).round(1), random.normal(size=(400, 6))
    twice = Classifier(reject=0.05).fit(np.r_[x, x + random.normal(0, jitter, x.shape)], np.r_[y, y])
    assert twice.held_out_accuracy_ < 0.55 and (twice.predict(queries) == -1).mean() < 0.15


@pytest.mark.parametrize("sizes", [(3, 3), (3, 7)])
def test_the_reported_accuracy_of_noise_is_not_above_chance(sizes):
    random, y = np.random.default_rng(0), np.repeat([0, 1], sizes)
    reported = [Classifier().fit(random.normal(size=(len(y), 2)), y).held_out_accuracy_ for _ in range(100)]
    assert np.mean(reported) < 0.57


def test_equal_rows_with_different_labels_share_the_probability():
    x, y = measured(10, 0, gap=5)
    classifier = Classifier().fit(pd.concat([x, x[:1]]), [*y, "c2"])
    first, _, last = classifier.predict_proba(x[:1])[0]
    assert 0.3 < last < first < 0.7
    flags = pd.DataFrame({"smoker": ["yes"] * 40 + ["no"] * 40})
    classifier = Classifier(inputs="features").fit(flags, [*"aaab" * 10, *"abbb" * 10])
    assert classifier.predict_proba(flags[:1])[0] == pytest.approx([0.75, 0.25], abs=0.02)
    assert classifier.held_out_accuracy_ == 0.75
    assert Classifier().fit(np.eye(24)[:, :1], [0, 1] * 12).held_out_accuracy_ < 0.6


def test_queries_that_are_examples_are_not_scored(cli, capsys):
    (support, y), (query, truth) = measured(10, 0), measured(5, 1)
    write(support, y, pd.concat([support.assign(label=y), query.assign(label=truth)]))
    cli(PREDICT)
    said = capsys.readouterr().out
    assert "of 15)" in said and "30 queries are also examples" in said


def test_one_example_of_each_class_makes_no_one_sure_of_noise():
    x = np.random.default_rng(0).normal(size=(203, 8))
    assert Classifier().fit(x[:3], [0, 1, 2]).predict_proba(x[3:]).max(1).mean() < 0.6


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "b", ""] * 4, "Label 3 is empty"),
        (["a", None, "b"] * 4, "Label 2 is empty"),
        (pd.Series(["a", "b", np.nan] * 4), "Label 3 is empty"),
        ([0, 1, 2, -1] * 3, "-1 often marks"),
        (["a;c", "b;c", "a;b"] * 4, "several tags"),
        (["cat", "dog", "Cat"] * 4, "spelling"),
        ([f"{1.5 * i + 90}" for i in range(12)], "measurements"),
        ([250_000 + 700 * i**2 for i in range(12)], "measurements"),
    ],
)
def test_labels_that_are_no_classes_are_refused(labels, message):
    x, _ = measured(4, 0)
    with pytest.raises(InputError, match=message):
        Classifier().fit(x, labels)
    if "empty" not in message:
        assert set(Classifier(exact_labels=True).fit(x, labels).classes_) == set(labels)


def test_a_table_that_is_too_wide_is_refused(cli):
    Path("support.csv").write_text("label," + ",".join(map(str, range(50_001))) + "\n")
    with pytest.raises(InputError, match="columns is limited to 50,000"):
        cli("predict --support support.csv --save saved")
