"""The options of `predict`, `suggest` and `export`."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from datamodules import InputError
from datamodules.storage.image_files import file_and_page
from fewshot.cli.arguments import TRUST_HELP, Parser
from fewshot.runs.outputs import OVERWRITE_HELP

READING = ("encoding", "decimal", "day_first", "sheet")
COLUMNS = ("features", "categories", "ignore", "keep")
FITTING = (
    *("run_dir", "backbone", "tune", "size", "squash", "levels", "prompt", "exact_labels"),
    *("classes", "no_names", "tags", "target"),
)


def support_parser(command: str, description: str | None) -> Parser:
    parser = Parser(command, description)
    add = parser.add_argument
    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "COLUMN"}
    about = "A folder of class folders, or a table of paths, texts or features with labels. It may be repeated."
    add("--support", type=Path, action="append", default=[], help=about)
    add("--classes", type=Path, metavar="FILE", help="A class on each line, and after a colon any description of it.")
    add("--no_names", action="store_true", help="Do not take the classes' names as evidence.")
    add("--priors", help="How common the classes are: equal (default), support, or as in a=0.95,b=0.05.")
    add("--tags", metavar="SEPARATOR", help="A label holds any number of tags, with this between them.")
    add("--target", metavar="COLUMN", help="Predict this column's number, with an interval, in place of a label.")
    add("--classifier", type=Path, help="A file that `predict --save` wrote. Any --support is added to its examples.")
    add("--run_dir", help="A trained run. Without one, a pretrained backbone is used.")
    add("--backbone", help="A timm or sentence-transformers model (default: DINOv2 small, or MiniLM).")
    add("--tune", action="store_true", help="Fine-tune the backbone, if held-out examples show that it helps.")
    add("--size", type=int, help="The side of an image (default: the backbone's own, and 224 for DINOv2 small).")
    add("--squash", action="store_true", help="Keep the whole of each image, where the backbone would crop it.")
    add(
        "--levels",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="Those pixel values, in images of over 8 bits.",
    )
    add("--features", **columns, help="A table's inputs (default: all others but identifiers).")
    add("--categories", **columns, help="Columns whose numbers are only names.")
    add("--ignore", **columns, help="Columns to leave out.")
    add("--keep", **columns, help="Columns to use even if they look like identifiers.")
    add("--task", metavar="COLUMN", help="The column that names each row's group, if it is not the run's own.")
    add("--prompt", help="What goes before each text, such as E5's 'query: ' (default: the model's own).")
    add("--exact_labels", action="store_true", help="Take each label as a class, exactly as it is written.")
    add("--text", metavar="COLUMN", help="The column of texts. With --features, those columns are used beside it.")
    add("--label", metavar="COLUMN", help="The column of labels (default: label, or the run's).")
    add("--trust", action="append", default=[], metavar="MODULE", help=TRUST_HELP)
    add("--encoding", help="The text encoding of CSV tables (default: UTF-8, or as a byte-order mark says).")
    add("--decimal", choices=[".", ","], help="The tables' decimal mark, if in doubt.")
    add("--day_first", type=str.lower, choices=["true", "false"], help="Whether 03/04/2024 is in April, if in doubt.")
    add("--sheet", help="The workbooks' sheet, if in doubt.")
    add("--no_cache", action="store_true", help="Neither read nor write the cache of embeddings.")
    add("--overwrite", action="store_true", help=OVERWRITE_HELP)
    parser.set_defaults(query=None, id=None, reject=None, device="cpu", bfloat16=False, needs_table=("label",))
    return parser


def refuse_given(options: Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        value = getattr(options, name, None)
        if value not in (None, []) and value is not False:
            raise InputError(f"--{name} has no effect here: {reason}. Leave it out.")


def add_device_options(parser: Parser) -> None:
    parser.add_argument("--device", default="cpu", help="Where to compute, such as cuda (default: cpu).")
    parser.add_argument(
        "--bfloat16", action="store_true", help="Run the backbone in bfloat16, which some processors do faster."
    )


def check_query_and_output(options: Namespace) -> None:
    if not file_and_page(options.query)[0].exists():
        raise InputError(f"--query {options.query} does not exist.")
    if options.output.suffix.lower() != ".csv" or options.output.is_dir():
        raise InputError(f"--output must be a .csv file, but is {options.output}.")


def priors_of(text: str) -> Any:
    """`equal`, `support`, or the mapping that `a=0.95,b=5%` spells. A class's name may hold a comma."""
    if text.lower() in ("equal", "support"):
        return text.lower()
    pair = r"\s*(.+?)\s*=\s*(\d*\.?\d+(?:e-?\d+)?)\s*(%?)\s*(?:[,;]|$)"
    if re.sub(pair, "", text):
        raise InputError(f"--priors must be equal, support, or shares such as a=0.95,b=0.05, but is {text!r}.")
    return {name: float(share) / (100 if percent else 1) for name, share, percent in re.findall(pair, text)}
