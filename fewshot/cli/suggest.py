"""Choose which inputs of a pool to label next. Filled in, the output is a table for --support."""

import codecs
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from datamodules import InputError
from datamodules.storage.names import folded
from fewshot.cli.support import Support
from fewshot.cli.support_options import add_device_options, check_query_and_output, support_parser
from fewshot.reports.tabulate import write_csv
from fewshot.serving.classifier import Classifier
from fewshot.serving.estimator import REASON
from fewshot.serving.files import Entry, is_table
from fewshot.serving.suggesting import RANDOM


def main(command: str, arguments: Sequence[str]) -> int:
    parser = support_parser(command, __doc__)
    parser.add_argument("--query", type=Path, required=True, help="The pool: a folder tree of images, or a table.")
    parser.add_argument("--output", type=Path, required=True, help="The CSV file to write.")
    parser.add_argument("--count", type=int, default=50, help="How many inputs to choose (default: 50).")
    parser.add_argument("--id", metavar="COLUMN", help="A column that names each row, and is no feature.")
    add_device_options(parser)
    parser.set_defaults(needs_table=())
    options = parser.parse_args(arguments)
    check_query_and_output(options)
    support = Support(options)
    if support.by_task or options.target:
        raise InputError("`suggest` chooses examples of classes. It does not take a regression, or a run with tasks.")
    support.outputs.claim(options.output)
    _take_labelled_rows(options, support)
    classifier, labelled = _classifier(options, support)
    table = (
        support.files.query_table(options.query, support.files.layout.input_columns)
        if is_table(options.query)
        else None
    )
    pool = _unlabelled(list(support.files.queries(options.query, (), lambda table: table.rows)[0]), support)
    inputs: Any = [entry.input for entry in pool]
    if table and support.files.layout.kind == "features":
        inputs = table.take(np.array([entry.source[1] for entry in pool if entry.source])).without(
            [support.files.layout.label]
        )
    positions, reasons = classifier.suggest(
        inputs, options.count, labelled=labelled, skip=lambda position, error: support.skip(pool[position], error)
    )
    if not positions:
        raise InputError(f"Everything in {options.query} has a label, or is a near-copy of something that has.")
    _write(options, support, [pool[position] for position in positions], reasons)
    return support.finish()


def _take_labelled_rows(options: Namespace, support: Support) -> None:
    """A pool that is partly labelled is a support table too."""
    label = support.files.layout.label
    if not is_table(options.query) or any(path.exists() and path.samefile(options.query) for path in options.support):
        return
    table = support.files.query_table(options.query, [])
    if table.has(label) and any(cells := table.texts(label)) and not all(cells) and not options.classifier:
        options.support = [*options.support, options.query]


def _classifier(options: Namespace, support: Support) -> tuple[Classifier, object]:
    """One that is fitted if it can be, and else the few inputs that have a label."""
    if options.classifier or len(set(support.examples.labels)) > 1:
        if not isinstance(classifier := support.estimator(), Classifier):
            raise InputError("`suggest` chooses examples of classes, and the saved file is of a regression.")
        return classifier, None
    return support.unfitted_classifier(), support.examples.inputs


def _unlabelled(pool: list[Entry], support: Support) -> list[Entry]:
    if all(entry.label for entry in pool):
        print(f"Every row of the pool has a {support.files.layout.label!r} already, so that column is disregarded.")
        return pool
    return [entry for entry in pool if not entry.label]


def _write(options: Namespace, support: Support, chosen: list[Entry], reasons: list[str]) -> None:
    label, rows = support.files.layout.label, [entry.cells() for entry in chosen]
    columns = [name for name in rows[0] if folded(name) not in (folded(label), REASON)]
    lines = ([*(row[name] for name in columns), "", reason] for row, reason in zip(rows, reasons, strict=True))
    with support.outputs.open(options.output) as file:
        if options.encoding:  # The mark lets the next round read this file beside those in that encoding.
            file.write(codecs.BOM_UTF8)
        write_csv(file, [*columns, label, REASON], lines)
    print(f"Wrote {len(rows):,} input(s) to {options.output}. Fill in its {label!r} column, and add it as a --support.")
    if audit := Counter(reasons)[RANDOM]:
        print(f"Chosen at random: {audit:,}. Label those too, since `predict` measures its accuracy on them.")
    if len(rows) < options.count:
        print(f"The pool has no more than {len(rows):,} that are not labelled, or near-copies.")
