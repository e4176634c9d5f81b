"""The options that `predict` and `export` share: a learner, and the examples to adapt it to."""

import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamodules import InputError
from datamodules.storage.image_files import count_skipped
from datamodules.tables.raw import Reading
from fewshot.adaptation.precision import usable_device
from fewshot.cli.arguments import TRUST_HELP, Parser
from fewshot.runs.outputs import OVERWRITE_HELP, Outputs
from fewshot.serving.classifier import Classifier
from fewshot.serving.files import Entry, Files, Layout, is_table

if TYPE_CHECKING:
    from fewshot.serving.group_answers import GroupClassification, GroupRegression

SOME_UNREADABLE = 1
_READING = ("encoding", "decimal", "day_first", "sheet")
_FITTING = ("support", "run_dir", "backbone", "tune", "size", "squash", "levels", "prompt", "exact_labels")
_COLUMNS = ("features", "categories", "ignore", "keep")


def support_parser(command: str, description: str | None) -> Parser:
    parser = Parser(command, description)
    add = parser.add_argument
    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "COLUMN"}
    add("--support", type=Path, help="A folder of class folders, or a table of paths, texts or features with labels.")
    add("--classifier", type=Path, help="A file that `predict --save` wrote, in place of --support.")
    add("--run_dir", help="A trained run. Without one, a pretrained backbone is used.")
    add("--backbone", help="A timm or sentence-transformers model (default: DINOv2 small, or MiniLM).")
    add("--tune", action="store_true", help="Fine-tune the backbone, if held-out examples show that it helps.")
    add("--size", type=int, help="The side of an image (default: the backbone's own, and 224 for DINOv2 small).")
    add("--squash", action="store_true", help="Keep the whole of each image, where the backbone would crop it.")
    add("--levels", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="Of images of over 8 bits, if in doubt.")
    add("--features", **columns, help="A table's inputs (default: all others but identifiers).")
    add("--categories", **columns, help="Columns whose numbers are only names.")
    add("--ignore", **columns, help="Columns that are no features.")
    add("--keep", **columns, help="Columns to use even if they look like identifiers.")
    add("--task", metavar="COLUMN", help="The column that names the tasks, if it is not the run's own.")
    add("--prompt", help="What goes before each text, such as E5's 'query: ' (default: the model's own).")
    add("--exact_labels", action="store_true", help="Take each label as a class, exactly as it is written.")
    add("--text", metavar="COLUMN", help="The column of texts.")
    add("--label", metavar="COLUMN", help="The column of labels (default: label, or the run's).")
    add("--trust", action="append", default=[], metavar="MODULE", help=TRUST_HELP)
    add("--encoding", help="The text encoding of CSV tables (default: UTF-8, or as a byte-order mark says).")
    add("--decimal", choices=[".", ","], help="The tables' decimal mark, if in doubt.")
    add("--day_first", type=str.lower, choices=["true", "false"], help="Whether 03/04/2024 is in April, if in doubt.")
    add("--sheet", help="The workbooks' sheet, if in doubt.")
    add("--overwrite", action="store_true", help=OVERWRITE_HELP)
    parser.set_defaults(query=None, id=None, reject=None, device="cpu", bfloat16=False)
    return parser


def refuse_given(options: Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        value = getattr(options, name, None)
        if value not in (None, []) and value is not False:
            raise InputError(f"--{name} has no effect here: {reason}. Leave it out.")


class Support:
    """What those options name.

    Attributes:
        trained: The preprocessing of the run, if there is one.
        outputs: Where the command may write.
        unanswered: A message for each input that got no answer.
    """

    def __init__(self, options: Namespace) -> None:
        self.options, self.trained, self.unanswered = options, dict[str, Any](), list[str]()
        self.outputs = Outputs([options.support, options.classifier, options.query], options.overwrite)
        if options.classifier:
            refuse_given(options, _FITTING, "the --classifier is fitted already")
        elif not options.run_dir:
            refuse_given(options, ("trust",), "there is no --run_dir")
        if not any(path and is_table(path) for path in (options.support, options.query)):
            refuse_given(options, (*_READING, "text", "label", "id"), "it is for tables, and none is given")
        if options.run_dir:
            self._read_run(options.run_dir)
        run, self.by_task = self.trained, bool(self.trained.get("target") or self.trained.get("classes"))
        if not (options.support or options.classifier or self.by_task):
            raise InputError("Name the examples with --support, or a saved --classifier.")
        if not self.by_task:
            refuse_given(options, ("task",), "it is for a run that was trained with --data.task")
        if options.classifier or options.run_dir or options.text or not is_table(options.support):
            idle = tuple(name for name in _COLUMNS if not (name == "ignore" and self.by_task))
            refuse_given(options, idle, "it is for a support table of features, with no run")
        reading = {name: getattr(options, name) for name in _READING if getattr(options, name)}
        reading |= {"day_first": options.day_first == "true"} if options.day_first else {}
        label = run.get("label") or run.get("group", "label")
        layout = Layout(label, run.get("text"), run.get("exact_labels", False), run.get("features"))
        self.files = Files(self._as_typed(layout), Reading(**reading), options.id)

    def _read_run(self, run_dir: str) -> None:
        # These import Lightning, which is slow.
        from fewshot.recipes.building import flatten
        from fewshot.records.checkpoint import read_record
        from fewshot.runs.folder import RunFolder
        from fewshot.runs.loading import find_checkpoint

        self.trained = read_record(find_checkpoint(run_dir)).preprocessing or {}
        if self.trained.get("kind") not in ("image", "text", "table"):
            raise InputError("This run was not trained on image files, texts or a table. Use fewshot.load in Python.")
        if self.trained["kind"] != "text":
            refuse_given(self.options, ("text",), "this run does not read texts")
        with suppress(InputError):
            if root := flatten(RunFolder(run_dir).read_config()).get("data.root"):
                self.outputs.inputs.append(Path(root))

    def _as_typed(self, layout: Layout) -> Layout:
        typed = {name: getattr(self.options, name) for name in ("label", "text", "exact_labels", "features")}
        return replace(layout, **{name: value for name, value in typed.items() if value})

    def groups(self) -> "GroupRegression | GroupClassification":
        """What predicts for each task, under a run that was trained with a task column."""
        from fewshot.runs.loading import load
        from fewshot.serving.group_answers import GroupClassification, GroupRegression

        options, regresses = self.options, bool(self.trained.get("target"))
        refuse_given(
            options, (*_FITTING[2:], "reject", "report", "save", "bfloat16"), "this run predicts for each task"
        )
        refuse_given(options, ("label", "top") if regresses else ("coverage",), "the run is of another kind")
        learner = load(options.run_dir, trust=options.trust).to(usable_device(options.device))
        kind = GroupRegression if regresses else GroupClassification
        return kind(learner, self.files, options.support, options.task, options.ignore or ())

    def classifier(self) -> Classifier:
        """Fitted or loaded. It says what it has made of the examples."""
        classifier = self._saved() if self.options.classifier else self._fitted()
        if classifier.fitted_.encoder.kind == "features":
            self.files.layout.features = classifier.columns_used()
        if summary := classifier.summary():
            print(summary)
        return classifier

    def _fitted(self) -> Classifier:
        options, layout = self.options, self.files.layout
        undecided = not (options.run_dir or options.text or options.features)
        entries, table = self.files.support(options.support, undecided)
        names = (*_FITTING[1:], *_COLUMNS, "trust", "reject", "device", "bfloat16")
        settings: dict[str, Any] = {name: getattr(options, name) for name in names} | {"inputs": layout.kind}
        settings["exact_labels"] = layout.exact_labels or not is_table(options.support)  # A folder is a class.
        inputs, labels, queries = [entry.input for entry in entries], [entry.label for entry in entries], None
        if table and not options.run_dir:
            if options.id and table.has(options.id) and options.id not in (options.features or options.keep or ()):
                settings["ignore"] = [*(options.ignore or ()), options.id]
            with suppress(InputError):  # Reading them again, by the columns that are used, will report that.
                queries = options.query and self.files.query_table(options.query, [])
        classifier = Classifier(**settings).fit(
            table or inputs,
            labels,
            names=[f"row {entry.key}" for entry in entries] if table else None,
            skip=lambda position, error: self.skip(options.support, entries[position], error),
            queries=queries,
        )
        classifier.fitted_.columns = {"label": layout.label, "text": layout.text, "exact_labels": layout.exact_labels}
        return classifier

    def _saved(self) -> Classifier:
        options = self.options
        classifier = Classifier.load(options.classifier, device=options.device, trust=options.trust)
        fitted = classifier.fitted_
        refuse_given(options, ("bfloat16",), "the --classifier keeps the precision that it was fitted in")
        if fitted.encoder.kind != "text":
            refuse_given(options, ("text",), "this classifier does not read texts")
        # One that was fitted in Python knows no columns.
        layout = Layout(**fitted.columns or {"text": "text" if fitted.encoder.kind == "text" else None})
        if fitted.encoder.kind == "features" and not (fitted.columns or hasattr(classifier, "feature_names_in_")):
            raise InputError(f"{options.classifier} was fitted on an array. Use fewshot.Classifier.load in Python.")
        self.files.layout = self._as_typed(layout)
        return classifier if options.reject is None else classifier.set_params(reject=options.reject)

    def skip(self, source: Path, entry: Entry, error: InputError) -> None:
        self.unanswered.append(
            f"{source}, row {entry.key} of the data: {error}" if isinstance(entry.key, int) else str(error)
        )

    def finish(self) -> int:
        """Name what was passed over, and return the exit status."""
        for message in (*self.unanswered, *([count_skipped(self.files.skipped)] if self.files.skipped else [])):
            print(f"fewshot: {message}", file=sys.stderr)
        return SOME_UNREADABLE if self.unanswered else 0
