"""Label images, texts or a table's rows from a few examples of each class, or predict a table's target."""

import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from datamodules import InputError
from datamodules.storage.image_files import file_and_page
from fewshot.cli.support import Support, refuse_given, support_parser
from fewshot.reports.tabulate import write_csv
from fewshot.serving import report
from fewshot.serving.labelling import Labelled, label_all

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
        help="Leave queries of no class unlabelled, and this share of the rest.",
    )
    add("--top", type=int, metavar="N", help="List the N most probable classes.")
    add("--coverage", type=float, metavar="SHARE", help=f"Of a regression's intervals (default: {_COVERAGE}).")
    add("--report", type=Path, metavar="DIR", help="Write DIR/index.html, on how far the labels can be trusted.")
    add("--save", type=Path, metavar="FILE", help="Keep the fitted classifier, for --classifier.")
    add("--device", default="cpu", help="Where to compute, such as cuda (default: cpu).")
    add("--bfloat16", action="store_true", help="Run the backbone in bfloat16, which some processors do faster.")
    support = Support(options := parser.parse_args(arguments))
    _check(options, support)
    if support.by_task:
        _predict_by_task(options, support)
    else:
        refuse_given(options, ("coverage",), "it is for regression")
        _classify(options, support)
    return support.finish()


def _check(options: Namespace, support: Support) -> None:
    if bool(options.query) != bool(options.output) or not (options.query or options.save or options.report):
        raise InputError("Name both a --query and an --output. To fit without labelling, give --save or --report.")
    if not options.query:
        refuse_given(options, ("top",), "there is no --query")
    elif not file_and_page(options.query)[0].exists():
        raise InputError(f"--query {options.query} does not exist.")
    elif options.output.suffix.lower() != ".csv" or options.output.is_dir():
        raise InputError(f"--output must be a .csv file, but is {options.output}.")
    if options.top is not None and options.top < 1:
        raise InputError(f"--top must be at least 1, but is {options.top}.")
    if options.coverage is not None and not 0 < options.coverage < 1:
        raise InputError(f"--coverage is a share between 0 and 1, such as 0.9, but is {options.coverage}.")
    page = options.report and options.report / report.PAGE
    support.outputs.claim(*filter(None, (options.output, options.save, page)))


def _predict_by_task(options: Namespace, support: Support) -> None:
    from fewshot.serving.group_answers import GroupClassification  # It imports Lightning, which is slow.

    if isinstance(groups := support.groups(), GroupClassification):
        top = min(options.top or 1, len(groups.classes))
        _write(options, support, ["row", "label", "confidence", *_runners_up(top)], groups.predict(options.query, top))
    else:
        rows = groups.predict(options.query, options.coverage or _COVERAGE)
        _write(options, support, ["row", "prediction", "lower", "upper"], rows)


def _runners_up(top: int) -> list[str]:
    return [f"{name}_{rank}" for rank in range(2, top + 1) for name in ("label", "confidence")]


def _classify(options: Namespace, support: Support) -> None:
    classifier = support.classifier()
    quality = report.Report(classifier)
    if classifier.fitted_.head.transductive:
        warnings.warn("This learner is transductive: each label depends on the other queries.", stacklevel=1)
    if options.query:  # What the queries show to be an identifier must stop the command before anything is saved.
        entries, count = support.files.queries(options.query, list(map(str, classifier.classes_)), classifier.values_of)
    if line := quality.held_out_line():
        print(line)
    if options.save:
        support.outputs.write(options.save, classifier.to_bytes())
        print(f"Saved the classifier to {options.save}")
    if options.query:
        top = min(options.top or 1, len(classifier.classes_))
        answers = label_all(classifier, entries, count, top, lambda *fault: support.skip(options.query, *fault))
        header = ["path" if support.files.layout.kind == "image" else "row", "label", "confidence", "familiarity"]
        header += _runners_up(top)
        _write(options, support, header, (_row(quality.add(answer), top, options.id) for answer in answers))
        for line in quality.query_lines():
            print(line)
    if options.report:
        support.outputs.write(page := options.report / report.PAGE, quality.page())
        print(f"Wrote {page}")


def _row(answer: Labelled, top: int, id: str | None) -> tuple[object, ...]:
    (_, confidence), *others = answer.ranked[:top]
    runners_up = (cell for pair in others for cell in pair)
    ids = [answer.entry.id] if id else []
    return answer.entry.key, answer.label, confidence, answer.familiarity, *runners_up, *ids


def _write(options: Namespace, support: Support, header: list[str], rows: Iterator[tuple[object, ...]]) -> None:
    if options.id:
        header.append(f"query_{options.id}" if options.id in header else options.id)
    with support.outputs.open(options.output) as file:
        count = write_csv(file, header, rows)
    print(f"Wrote {count:,} prediction(s) to {options.output}")
