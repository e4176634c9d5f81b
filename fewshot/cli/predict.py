"""Label images, texts or a table's rows from a few examples or the classes' names, or predict a number for each."""

import itertools
import shlex
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from datamodules import InputError
from fewshot.cli.support import Support
from fewshot.cli.support_options import add_device_options, check_query_and_output, refuse_given, support_parser
from fewshot.reports.tabulate import write_csv
from fewshot.serving import page
from fewshot.serving.classifier import Classifier
from fewshot.serving.files import Entry
from fewshot.serving.labelling import Labelled, label_all, paired
from fewshot.serving.regressor import Regressor
from fewshot.serving.report import Report
from fewshot.serving.tags import micro_f1

Row = tuple[object, ...]
_COVERAGE = 0.9


def main(command: str, arguments: Sequence[str]) -> int:
    parser = support_parser(command, __doc__)
    add = parser.add_argument
    add("--query", type=Path, help="An image, a folder tree, or a table.")
    add("--output", type=Path, help="The CSV file to write.")
    add("--id", metavar="COLUMN", help="A column of the query table to copy into the output.")
    add(
        "--reject",
        type=float,
        metavar="SHARE",
        help="Leave out-of-distribution queries unlabelled. SHARE of the in-distribution ones are rejected too.",
    )
    add("--top", type=int, metavar="N", help="List the N most probable classes.")
    add("--coverage", type=float, metavar="SHARE", help=f"Targets that an interval should hold (default: {_COVERAGE}).")
    add("--report", type=Path, metavar="DIR", help="Write DIR/index.html, to judge the labels and to add more.")
    add("--save", type=Path, metavar="FILE", help="Keep what was fitted, for --classifier.")
    add_device_options(parser)
    support = Support(options := parser.parse_args(arguments))
    _check(options, support)
    if support.by_task:
        _predict_by_task(options, support)
        return support.finish()
    estimator, queries = support.estimator(), None
    if options.query:  # What the queries show to be an identifier must stop the command before anything is saved.
        classes = list(map(str, getattr(estimator, "classes_", ())))
        queries = support.files.queries(options.query, classes, estimator.values_of)
    if options.save:
        support.outputs.write(options.save, estimator.to_bytes())
        print(f"Saved the {type(estimator).__name__.lower()} to {options.save}")
    if isinstance(estimator, Regressor):
        _regress(options, support, estimator, queries)
    elif estimator.multilabel_:
        _tag(options, support, estimator, queries)
    else:
        _classify(options, support, estimator, queries, arguments)
    return support.finish()


def _check(options: Namespace, support: Support) -> None:
    if bool(options.query) != bool(options.output) or not (options.query or options.save or options.report):
        raise InputError("Name both a --query and an --output. To fit without labelling, give --save or --report.")
    if options.query:
        check_query_and_output(options)
    else:
        refuse_given(options, ("top", "coverage"), "there is no --query")
    if options.top is not None and options.top < 1:
        raise InputError(f"--top must be at least 1, but is {options.top}.")
    if options.coverage is not None and not 0 < options.coverage < 1:
        raise InputError(f"--coverage is a share between 0 and 1, such as 0.9, but is {options.coverage}.")
    support.outputs.claim(*filter(None, (options.output, options.save, options.report and options.report / page.NAME)))


def _predict_by_task(options: Namespace, support: Support) -> None:
    from fewshot.serving.group_answers import GroupClassification  # It imports Lightning, which is slow.

    if isinstance(groups := support.groups(), GroupClassification):
        top = min(options.top or 1, len(groups.classes))
        _write(options, support, ["label", "confidence", *_runners_up(top)], groups.predict(options.query, top))
    else:
        rows = groups.predict(options.query, options.coverage or _COVERAGE)
        _write(options, support, ["prediction", "lower", "upper"], rows)


def _regress(
    options: Namespace, support: Support, regressor: Regressor, queries: tuple[Iterator[Entry], int] | None
) -> None:
    print(f"Held-out R² on the support set: {regressor.held_out_r2_:.3f}")
    reach = regressor.fitted_.head.reach_of(options.coverage or _COVERAGE)

    def rows(entries: Iterator[Entry], count: int) -> Iterator[Row]:
        for answered, (_, outputs) in paired(regressor.answers, entries, count, support.skip):
            for entry, (mean, std) in zip(answered, outputs.tolist(), strict=True):
                yield _with_key_and_id(entry, options, mean, mean - reach * std, mean + reach * std)

    if queries:
        _write(options, support, ["prediction", "lower", "upper"], rows(*queries))


def _tag(
    options: Namespace, support: Support, classifier: Classifier, queries: tuple[Iterator[Entry], int] | None
) -> None:
    true, chosen = map(torch.from_numpy, classifier.held_out_labels())
    where = f"the audit of {len(true)} example(s)" if classifier.fitted_.chosen.any() else "the support set"
    if len(true):
        print(f"Leave-one-out micro-F1 on {where}: {micro_f1(chosen, true):.3f}")
    separator, tags = support.files.layout.tags or ";", classifier.classes_.astype(str)

    def rows(entries: Iterator[Entry], count: int) -> Iterator[Row]:
        for answered, answers in paired(classifier.answers, entries, count, support.skip):
            for entry, chances, familiarity in zip(answered, answers.probabilities, answers.familiarity, strict=True):
                order = (-chances).argsort(kind="stable")[: (chances >= classifier.fitted_.head.threshold).sum()]
                confidences = separator.join(f"{chance:.4f}" for chance in chances[order])
                yield _with_key_and_id(entry, options, separator.join(tags[order]), confidences, round(familiarity, 6))

    if queries:
        _write(options, support, ["label", "confidence", "familiarity"], rows(*queries))


def _classify(
    options: Namespace,
    support: Support,
    classifier: Classifier,
    queries: tuple[Iterator[Entry], int] | None,
    arguments: Sequence[str],
) -> None:
    report = Report(classifier, queries[1] if queries and options.report else 0)
    if classifier.fitted_.head.transductive:
        warnings.warn("This learner is transductive: each label depends on the other queries.", stacklevel=1)
    if line := report.held_out_line():
        print(line)
    if queries:
        top = min(options.top or 1, len(classifier.classes_))
        answers = map(report.add, label_all(classifier, *queries, max(top, page.CHOICES), support.skip))
        header = ["label", "confidence", "familiarity", *_runners_up(top)]
        _write(options, support, header, (_row(answer, top, options) for answer in answers))
        for line in report.query_lines():
            print(line)
    if options.report:
        names = (f"round-{number}.csv" for number in itertools.count(len(options.support) + 1))
        download = next(
            name for name in names if not Path(name).exists() and name not in (x.name for x in options.support)
        )
        job = page.Job(
            {
                "Examples": [*options.support, options.classifier],
                "Names": [options.classes],
                "Queries": [options.query],
            },
            support.files.layout,
            [] if options.classifier else support.examples.entries,
            download,
            shlex.join(["fewshot", "predict", *arguments, "--support", download]),
        )
        support.outputs.write(path := options.report / page.NAME, page.render(report, job))
        print(f"Wrote {path}")


def _runners_up(top: int) -> list[str]:
    return [f"{name}_{rank}" for rank in range(2, top + 1) for name in ("label", "confidence")]


def _row(answer: Labelled, top: int, options: Namespace) -> Row:
    (_, confidence), *others = answer.ranked[:top]
    runners_up = (cell for pair in others for cell in pair)
    return _with_key_and_id(answer.entry, options, answer.label, confidence, answer.familiarity, *runners_up)


def _with_key_and_id(entry: Entry, options: Namespace, *cells: object) -> Row:
    return (entry.key, *cells, entry.id) if options.id else (entry.key, *cells)


def _write(options: Namespace, support: Support, header: list[str], rows: Iterator[Row]) -> None:
    header = ["path" if support.files.layout.kind == "image" else "row", *header]
    if options.id:
        header.append(f"query_{options.id}" if options.id in header else options.id)
    with support.outputs.open(options.output) as file:
        count = write_csv(file, header, rows)
    print(f"Wrote {count:,} prediction(s) to {options.output}")
