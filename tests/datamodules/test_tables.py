"""Tables as people save and type them."""

import datetime
import gzip
import re

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from datamodules import InputError, Table
from datamodules.tables import files
from datamodules.tables.cells import Cells, blocks, decimal_mark
from datamodules.tables.files import read_table
from datamodules.tables.raw import Reading


def numbers(table, names):
    columns = blocks(table, names)
    return np.concatenate([cells.numbers(decimal_mark(table, columns)) for cells in columns]).T


def days(table, day_first=None):
    return Cells(table, ["day"]).days(day_first)[0].tolist()


CLEAN = "label,x,y\n007,1.5,-2\nNA,1200.25,0.125\n"
VARIANTS = {
    "clean": CLEAN,
    "spreadsheet": "\ufeffLabel;X;Y\r\n007;1,5;-2\r\nNA;1.200,25;0,125\r\n;;\r\n",
    "titled": "Survey, 2024\n\nlabel\tx\ty\n\n007\t1.5\t\u22122\n NA \t 1 200.25\t1.25E-1\n",
    "quoted": '"y","label","x",\n"-2","007","1.5",\n".125","NA","1,200.25",\n',
    "wrapped": 'label,"x\n","\ny"\n007,1.5,-2,,\nNA,1200.25,0.125,,\n',
    "money": 'label,x,y\n007,$1.50,($2.00)\nNA,"$1,200.25",0.125\n',
    "euros": "label;x;y\n007;1,50 €;-2%\nNA;1.200,25 €;0,125 %\n",
    "ledger": "label,x,y\n007,１．５,2-\nNA,1\u202f200.25,0.125\n",
    "spaced": 'label, x, y\r007, "1.5", -2\rNA, "1,200.25", 0.125',
    "short": "label,x,y,\n007,1.5,-2\n \nNA,1200.25,0.125,\n",
    "indexed": ",label,x,y\n0,007,1.5,-2\n,label,x,y\n1,NA,1200.25,0.125\n",
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_table_reads_as_the_clean_one(name, tmp_path):
    (tmp_path / "t.csv").write_bytes(VARIANTS[name].encode())
    table = read_table(tmp_path / "t.csv", ["label"])
    assert table.labels("label") == ["007", "NA"]
    assert len(list(filter(None, table.names))) == 3
    assert numbers(table, ["x", "y"]).tolist() == [[1.5, -2], [1200.25, 0.125]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\n\nlabel,x\na,1\nb,1o\n", "row 5, column 'x' holds '1o'"),
        ('label,x\na,"1,5\nb,2\n', "line 2.*never closed"),
        ("label,x\na,1\nb,inf\n", "row 3, column 'x' holds 'inf'"),
        ("label,x\na,1\n,2\n", "row 3, column 'label' is empty"),
        ("label;x\na;1,234\n", "row 2.*decimal mark"),
        ("label;x\na;1,5\nb;2.5\n", "decimal mark"),
        ("label,x\na,1\nb,1,5\n", "row 3 has more cells"),
        ("label,x\ncat,1\nCat,2\n", "row 3.*'Cat'.*earlier row has 'cat'"),
        ("kind,x\na,1\n", "no columns called 'label'.*kind"),
        ("label,x,x\na,1,2\n", "2 columns called 'x'"),
        ("label,x\ncaf\xe9,1\n", "not utf-8 text"),
        ("label,x\na,1\nb,2\nTotal,3\n", "row 4, column 'label' looks like a row of totals"),
        ("label\tx\na\t1.200\nb\t950\n", "decimal mark"),
        ("label,x\n", "no rows"),
        ("title\n\nlabel,x\na\nb,1,5\n", "row 5 has more cells"),
        pytest.param("label,x\n" + "a,1\n" * 300_000 + "caf\xe9,1\n", "not utf-8 text", id="late byte"),
    ],
)
def test_a_faulty_or_ambiguous_table_names_the_cause(text, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode("latin1"))
    with pytest.raises(InputError, match=message):
        table = read_table(tmp_path / "t.csv", ["label"])
        table.labels("label")
        numbers(table, ["x"])


def test_every_kind_of_file_gives_the_same_values_and_row_numbers(tmp_path):
    frame = pd.DataFrame(
        {"label": ["é", None, "7"], "x": [1.5, None, 3], "day": pd.to_datetime(["1970-01-03", None, "1971-01-01"])}
    )
    frame.to_csv(tmp_path / "plain.csv", index=False)
    frame.to_csv(tmp_path / "wide.txt", index=False, sep="\t", encoding="utf-16")
    (tmp_path / "big-endian.csv").write_bytes(("\ufeff" + frame.to_csv(index=False)).encode("utf-16-be"))
    (tmp_path / "packed.csv.gz").write_bytes(gzip.compress((tmp_path / "plain.csv").read_bytes()))
    with pd.ExcelWriter(tmp_path / "book.XLSX", "openpyxl") as book:
        pd.DataFrame({"about": ["a survey"]}).to_excel(book, sheet_name="Notes")
        frame.assign(label=["é", None, 7]).to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
    for path in tmp_path.iterdir():
        table = read_table(path, ["label"])
        assert table.rows.tolist() == [1, 3] and table.labels("label") == ["é", "7"], path
        assert numbers(table, ["x"]).tolist() == [[1.5], [3]] and days(table) == [2, 365]


@pytest.mark.parametrize(
    "spelling", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%Y/%m/%d %H:%M"]
)
def test_a_date_is_the_same_in_any_spelling(spelling, tmp_path):
    dates = [datetime.date(2024, 3, 4), datetime.date(2023, 11, 25)]
    (tmp_path / "t.csv").write_text("day;x\n" + "".join(f"{date:{spelling}};1\n" for date in dates))
    table = read_table(tmp_path / "t.csv", ["day"])
    assert Cells(table, ["day"]).kinds() == ["date"]
    assert days(table) == [(date - datetime.date(1970, 1, 1)).days for date in dates]


def test_doubtful_dates_units_and_sheets_are_named(tmp_path):
    (tmp_path / "t.csv").write_text("day,cost,share\n01/02/1970,$1,5%\n02/02/1970,€2,0.07\n", "utf-8")
    table = read_table(tmp_path / "t.csv", ["day"])
    assert [days(table, first)[0] for first in (True, False)] == [31, 1]
    for ask, message in (
        (lambda: days(table), "row 2.*day from the month"),
        (Cells(table, ["cost"]).units, "row 3.*Use one unit"),
        (Cells(table, ["share"]).units, "row 3.*percentages"),
    ):
        with pytest.raises(InputError, match=message):
            ask()
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        for year in (2023, 2024):
            pd.DataFrame({"x": [year]}).to_excel(book, sheet_name=str(year))
    assert read_table(tmp_path / "t.xlsx", ["x"], Reading(sheet="2024")).texts("x") == ["2024"]
    with pytest.raises(InputError, match="2023, 2024"):
        read_table(tmp_path / "t.xlsx", ["x"])


def test_typed_cells_never_pass_through_text_or_floats(tmp_path):
    pd.DataFrame({"x": [1.234, "2,5"], "label": ["a", "b"]}).to_excel(tmp_path / "t.xlsx", index=False)
    assert numbers(read_table(tmp_path / "t.xlsx", ["x"], Reading(decimal=",")), ["x"]).tolist() == [[1.234], [2.5]]
    ids, spelled = [2**62 + 1, None, 3], pa.array(["1,234", "2,345", "3,456"], pa.large_string())
    pq.write_table(pa.table({"ref": ids, "x": spelled}), tmp_path / "t.parquet")
    table = read_table(tmp_path / "t.parquet", ["ref"])
    assert table.texts("ref") == [str(2**62 + 1), "", "3"]
    with pytest.raises(InputError, match="decimal mark"):
        numbers(table, ["x"])


@pytest.mark.parametrize("opened", [[0], [1, 3], [0, 1, 4]])
def test_a_stray_quote_swallows_no_row(opened, tmp_path):
    texts = [f"{chr(34) * (i in opened)}line {i}, of five" for i in range(5)]
    (tmp_path / "t.tsv").write_text("text\tlabel\n" + "".join(f"{text}\ta\n" for text in texts))
    assert read_table(tmp_path / "t.tsv", ["text"]).texts("text") == texts


def test_a_quoted_cell_of_several_lines_stays_one_and_rows_between_stray_quotes_do_not(tmp_path):
    def texts(content):
        (tmp_path / "t.csv").write_text(content)
        return read_table(tmp_path / "t.csv", ["text"]).texts("text")

    assert texts('text,label\n"Refund of 1,000\nplease",money\nlost,card\n') == ["Refund of 1,000\nplease", "lost"]
    assert len(texts('text, label\n"big screen, a\nfine, b\nit is 15", a\nok, b\n')) == 4
    assert len(texts('id,text\n1,"big screen\n2,fine\n3,it is 15"\n4,ok\n')) == 4
    with pytest.raises(InputError, match="line 2 opens"):
        texts('text\tlabel\n"big\ta\nfine\tb\n15"\ta\nshort\n')


def test_an_open_document_workbook_is_read(tmp_path):
    pd.DataFrame({"label": ["a", "b"], "x": [1.5, 2]}).to_excel(tmp_path / "t.ods", index=False, engine="odf")
    assert numbers(read_table(tmp_path / "t.ods", ["label"]), ["x"]).tolist() == [[1.5], [2]]


def test_merged_cells_and_years_on_both_sides_of_2000_are_named(tmp_path):
    book = openpyxl.Workbook()
    for row in (["site", "x"], ["north", 1], [None, 2]):
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="merged cells at row 2"):
        read_table(tmp_path / "t.xlsx", ["x"])
    noise().assign(born=np.resize(["25/03/58", "14/07/91"], 300)).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match=r"'born'.*century"):
        Table(tmp_path / "t.csv", label="kind").setup("fit")


def test_a_column_that_sorts_the_classes_stops_training_until_it_is_settled(tmp_path):
    noise().assign(sample=np.random.default_rng(0).geometric(0.05, 300).cumsum()).sample(frac=1, random_state=0).to_csv(
        tmp_path / "t.csv", index=False
    )
    with pytest.raises(InputError, match=r"'sample'.*--ignore.*--keep"):
        Table(tmp_path / "t.csv", label="kind").setup("fit")
    assert Table(tmp_path / "t.csv", label="kind", ignore=["sample"]).format.features == ["x", "n"]
    assert Table(tmp_path / "t.csv", label="kind", keep=["sample"]).format.features == ["x", "n", "sample"]


def noise(rows=300):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "kind": [f"k{i // 20}" for i in range(rows)],
            "x": random.normal(size=rows),
            "n": random.integers(9, size=rows),
        }
    )


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("entry", np.arange(300) + 1000),
        ("SampleID", np.arange(300) * 37),
        ("specimen", [f"S-{i}" for i in range(300)]),
        ("nearly", np.maximum(np.arange(300), 1)),
        ("ticket", 5000 + np.random.default_rng(1).integers(1, 9, 300).cumsum()),
        ("Kind (short)", [f"K{i // 20}" for i in range(300)]),
        ("code", np.arange(300) // 20 * 3),
    ],
)
def test_a_column_that_names_rows_or_classes_is_no_feature(name, values, shuffled, tmp_path):
    frame = noise().assign(**{name: values})
    (frame.sample(frac=1, random_state=0) if shuffled else frame).to_csv(tmp_path / "t.csv", index=False)
    with pytest.warns(UserWarning, match=re.escape(name)):
        assert Table(tmp_path / "t.csv", label="kind").format.features == ["x", "n"]
    assert Table(tmp_path / "t.csv", label="kind", features=["x", name]).format.features == ["x", name]


def test_a_footnote_is_no_row_of_gaps(tmp_path):
    (tmp_path / "t.csv").write_text(noise().to_csv(index=False) + "Source: a survey\n")
    with pytest.raises(InputError, match=r"row 302.*footnote"):
        Table(tmp_path / "t.csv", label="kind").setup("fit")


def test_a_timestamp_of_sorted_rows_is_no_feature_but_a_measurement_that_sorts_them_is(tmp_path):
    noise().assign(taken=pd.date_range("2024", periods=300, freq="11h").date).to_csv(tmp_path / "a.csv", index=False)
    noise().sort_values("x").to_csv(tmp_path / "b.csv", index=False)
    with pytest.warns(UserWarning, match="taken"):
        assert [Table(tmp_path / name, label="kind").format.features for name in ("a.csv", "b.csv")] == [["x", "n"]] * 2


def test_categories_dates_and_gaps_are_encoded_by_training_rows_alone(tmp_path):
    frame = noise().assign(
        sky=np.resize(["Sun", "rain", "sun ", ""], 300), day=np.resize(pd.date_range("2024", periods=20), 300)
    )
    frame.loc[::7, "x"] = None
    frame.to_csv(tmp_path / "t.csv", index=False)
    training = frame.kind.isin(Table(tmp_path / "t.csv", label="kind").tasks("train").classes)
    frame.loc[~training, "sky"] = "fog"
    frame.to_csv(tmp_path / "t.csv", index=False, na_rep="N/A")
    frame.to_parquet(tmp_path / "t.parquet")
    data, typed = (Table(tmp_path / name, label="kind") for name in ("t.csv", "t.parquet"))
    assert data.tasks("val").fingerprint == typed.tasks("val").fingerprint
    inputs = pd.DataFrame(data.tasks("val").items.rows.numpy(), columns=data.format.inputs)
    assert {name for name in inputs if name.startswith("sky")} == {"sky=", "sky=rain", "sky=sun"}
    assert (inputs["sky=sun"] == frame.sky.isin(["Sun", "sun "])).all() and (
        inputs["x:missing"] == frame.x.isna()
    ).all()
    expected = ((frame.x - frame.x[training].mean()) / frame.x[training].std(ddof=0)).fillna(0)
    assert inputs.x.tolist() == pytest.approx(expected.tolist(), abs=1e-6)
    assert (
        inputs["day:sin of week"].groupby(frame.day.dt.day_of_week).std().max() < 1e-6 < inputs["day:sin of week"].std()
    )


def test_an_oversized_table_is_refused_unread(tmp_path):
    with open(tmp_path / "t.csv", "wb") as file:
        file.truncate(files.MAX_BYTES + 1)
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
