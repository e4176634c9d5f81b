"""The options that `predict`, `suggest` and `export` share: a learner, and the examples to adapt it to."""

import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamodules import InputError
from datamodules.storage.image_files import count_skipped
from datamodules.tables.raw import Reading
from fewshot.adaptation.precision import usable_device
from fewshot.cli.support_options import COLUMNS, FITTING, READING, priors_of, refuse_given
from fewshot.runs.outputs import Outputs
from fewshot.serving.classifier import Classifier
from fewshot.serving.estimator import Estimator
from fewshot.serving.examples import Examples, read_classes, read_examples
from fewshot.serving.files import Entry, Files, Layout, is_table
from fewshot.serving.regressor import Regressor
from fewshot.serving.saving import holds_regressor

if TYPE_CHECKING:
    from fewshot.serving.group_answers import GroupClassification, GroupRegression

SOME_UNREADABLE = 1
_ENCODING = ("backbone", "size", "squash", "levels", "prompt", *COLUMNS, "device", "bfloat16")
_OF_CLASSES = ("classes", "no_names", "priors", "tags", "tune", "exact_labels", "label", "reject", "top", "report")
_UNEVEN = 2


class Support:
    """What those options name.

    Attributes:
        trained: The preprocessing of the run, if there is one.
        by_task: Whether that run was trained with a task column, and so adapts to each task.
        outputs: Where the command may write.
        unanswered: A message for each input that got no answer.
    """

    def __init__(self, options: Namespace) -> None:
        self.options, self.trained, self.unanswered = options, dict[str, Any](), list[str]()
        given = [*options.support, options.classes, options.classifier, options.query]
        self.outputs = Outputs(given, options.overwrite)
        if options.classifier:
            refuse_given(options, FITTING, "the --classifier is fitted already")
        elif not options.run_dir:
            refuse_given(options, ("trust",), "there is no --run_dir")
        tables = [path for path in (*options.support, options.query) if path and is_table(path)]
        if not tables:
            refuse_given(options, (*READING[1:], "text", "id", "target", "tags"), "it is for tables, and none is given")
            idle: tuple[str, ...] = () if options.classes else ("encoding",)
            refuse_given(options, (*idle, *options.needs_table), "it is for tables, and none is given")
        if options.run_dir:
            self._read_run(options.run_dir)
        run, self.by_task = self.trained, bool(self.trained.get("target") or self.trained.get("classes"))
        if not self.by_task:
            refuse_given(options, ("task",), "it is for a run that was trained with --data.task")
        if options.classifier or options.run_dir or not tables or (options.text and not options.features):
            idle = tuple(name for name in COLUMNS if not (name == "ignore" and self.by_task))
            refuse_given(
                options, idle, "it is for a support table of features, with no run. Beside --text, give --features"
            )
        reading = {name: getattr(options, name) for name in READING if getattr(options, name)}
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

        refuse_given(self.options, ("target", "tags", "classes", "no_names"), "the --run_dir has its own method")
        self.trained = read_record(find_checkpoint(run_dir)).preprocessing or {}
        if self.trained.get("kind") not in ("image", "text", "table"):
            raise InputError("This run was not trained on image files, texts or a table. Use fewshot.load in Python.")
        if self.trained["kind"] != "text":
            refuse_given(self.options, ("text",), "this run does not read texts")
        with suppress(InputError):
            if root := flatten(RunFolder(run_dir).read_config()).get("data.root"):
                self.outputs.inputs.append(Path(root))

    def _as_typed(self, layout: Layout) -> Layout:
        typed = {name: getattr(self.options, name) for name in ("label", "text", "exact_labels", "features", "tags")}
        typed |= {"label": self.options.target, "numbers": True} if self.options.target else {}
        return replace(layout, **{name: value for name, value in typed.items() if value})

    @cached_property
    def examples(self) -> Examples:
        """Reading them settles whether a table holds features or paths. With none, the queries do."""
        options = self.options
        undecided = not (options.run_dir or options.text or options.features or options.classifier)
        examples = read_examples(self.files, options.support, undecided)
        if undecided and not options.support and options.query and is_table(options.query):
            self.files.decide(self.files.query_table(options.query, []))
        for remark in examples.remarks:
            print(remark)
        return examples

    def groups(self) -> "GroupRegression | GroupClassification":
        """What predicts for each task, under a run that was trained with a task column."""
        from fewshot.runs.loading import load
        from fewshot.serving.group_answers import GroupClassification, GroupRegression

        options, regresses = self.options, bool(self.trained.get("target"))
        idle = (*FITTING[1:], "priors", "reject", "report", "save", "bfloat16")
        refuse_given(options, idle, "this run predicts for each task")
        refuse_given(options, ("label", "top") if regresses else ("coverage",), "the run is of another kind")
        learner = load(options.run_dir, trust=options.trust).to(usable_device(options.device))
        kind = GroupRegression if regresses else GroupClassification
        return kind(learner, self.files, options.support, options.task, options.ignore or (), not options.no_cache)

    def estimator(self) -> Classifier | Regressor:
        """Fitted or loaded. It says what it has made of the examples."""
        estimator = self._saved() if self.options.classifier else self._fitted()
        if estimator.fitted_.encoder.kind == "features":
            self.files.layout.features = estimator.columns_used()
        if isinstance(estimator, Regressor):
            refuse_given(self.options, _OF_CLASSES, "it is for classes, and this predicts a number")
        else:
            refuse_given(self.options, ("coverage",), "it is for regression")
        for line in filter(None, (estimator.summary(), self._assumed_priors(estimator))):
            print(line)
        return estimator

    def settings(self, *more: str) -> dict[str, Any]:
        """The arguments that say how inputs are encoded, and these others."""
        options, layout, table = self.options, self.files.layout, self.examples.table
        settings = {name: getattr(options, name) for name in (*_ENCODING, *more)}
        settings |= {"inputs": layout.kind, "cache": not options.no_cache}
        if layout.kind == "features":
            settings["text"] = layout.text
            named = options.features or options.keep or ()
            has_id = options.id and (table.has(options.id) if table else not self.examples.entries)
            if has_id and options.id not in named and not options.run_dir:
                settings["ignore"] = [*(options.ignore or ()), options.id]
        return settings

    def unfitted_classifier(self) -> Classifier:
        options = self.options
        settings = self.settings("run_dir", "tune", "trust", "reject")
        # A folder is a class, whatever its name.
        exact = self.files.layout.exact_labels or (bool(options.support) and not any(map(is_table, options.support)))
        classes = read_classes(options.classes, self.files) if options.classes else None
        names = {"classes": classes, "use_names": not options.no_names, "priors": priors_of(options.priors or "equal")}
        return Classifier(**settings, **names, exact_labels=exact)

    def _fitted(self) -> Classifier | Regressor:
        options, examples, layout = self.options, self.examples, self.files.layout
        if not (examples.entries or options.classes):
            raise InputError(
                "No row of the --support has a label. Fill some in."
                if options.support
                else "Name the examples with --support, their names with --classes, or a saved --classifier."
            )
        if options.classes and layout.kind == "features" and not (layout.text and examples.entries):
            raise InputError("--classes is for images, and for a --text column. Other columns need a --support.")
        details: dict[str, Any] = {"names": examples.names, "skip": self._skip_example}
        if examples.table and options.query and not options.run_dir:
            with suppress(InputError):  # Reading them again, by the columns that are used, will report that.
                details["queries"] = self.files.query_table(options.query, [])
        if layout.kind == "text" and options.query and not examples.entries:
            details["queries"] = self.files.cells(self.files.query_table(options.query, layout.input_columns))
        estimator: Classifier | Regressor
        if layout.numbers:
            refuse_given(options, _OF_CLASSES, "it is for classes, and --target is a number")
            estimator = Regressor(**self.settings()).fit(examples.inputs, examples.labels, **details)
        elif layout.tags:
            import pandas as pd

            refuse_given(options, ("top", "report"), "an input has any number of --tags")
            estimator = self.unfitted_classifier()
            tags, flags = examples.tags(layout.tags, list(estimator.classes or ()), layout.exact_labels)
            estimator.fit(examples.inputs, pd.DataFrame(flags, columns=tags), reasons=examples.reasons, **details)
        else:
            estimator = self.unfitted_classifier()
            estimator.fit(examples.inputs, examples.labels, reasons=examples.reasons, **details)
        estimator.fitted_.columns = {name: x for name, x in asdict(layout).items() if name != "features"}
        return estimator

    def _saved(self) -> Classifier | Regressor:
        options = self.options
        kind = Regressor if holds_regressor(options.classifier) else Classifier
        estimator = kind.load(
            options.classifier, device=options.device, trust=options.trust, cache=not options.no_cache
        )
        fitted = estimator.fitted_
        refuse_given(options, ("bfloat16",), "the --classifier keeps the precision that it was fitted in")
        if fitted.encoder.kind != "text":
            refuse_given(options, ("text",), "this classifier does not read texts alone")
        # One that was fitted in Python knows no columns.
        layout = Layout(**fitted.columns or {"text": "text" if fitted.encoder.kind == "text" else None})
        if fitted.encoder.kind == "features":
            if not (fitted.columns or hasattr(estimator, "feature_names_in_")):
                raise InputError(f"{options.classifier} was fitted on an array. Use its `load` in Python.")
            layout.features = estimator.columns_used()
        self.files.layout = self._as_typed(layout)
        if isinstance(estimator, Regressor) or estimator.multilabel_:
            idle = ("support", "reject", "priors", "top", "report")
            refuse_given(options, idle, "the saved file is of a regression, or of tags")
            return estimator
        changes = {"reject": options.reject, "priors": options.priors and priors_of(options.priors)}
        estimator.set_params(**{name: value for name, value in changes.items() if value is not None})
        if (more := self.examples).entries:
            labels = more.labels if estimator.classes_.dtype.kind in "OU" else _as_numbers(more.labels, estimator)
            estimator.partial_fit(more.inputs, labels, names=more.names, skip=self._skip_example, reasons=more.reasons)
        return estimator

    def _assumed_priors(self, estimator: Estimator) -> str:
        if not isinstance(estimator, Classifier) or estimator.multilabel_ or self.options.priors:
            return ""
        sizes = estimator.fitted_.y.bincount()
        if (
            estimator.priors != "equal"
            or not len(sizes := sizes[sizes > 0])
            or sizes.max() < _UNEVEN * (sizes.min() + 1)
        ):
            return ""
        return (
            f"The classes have {sizes.min()} to {sizes.max()} examples, and are assumed to be equally common among the "
            "queries. If some are rare there too, give --priors support, or their shares."
        )

    def _skip_example(self, position: int, error: InputError) -> None:
        self.skip(self.examples.entries[position], error)

    def skip(self, entry: Entry, error: InputError) -> None:
        is_row = isinstance(entry.key, int) and entry.source
        place = f"{entry.source[0].source}, row {entry.key} of the data: " if is_row and entry.source else ""
        self.unanswered.append(f"{place}{error}")

    def finish(self) -> int:
        """Name what was passed over, and return the exit status."""
        for message in (*self.unanswered, *([count_skipped(self.files.skipped)] if self.files.skipped else [])):
            print(f"fewshot: {message}", file=sys.stderr)
        return SOME_UNREADABLE if self.unanswered else 0


def _as_numbers(labels: list[str], classifier: Classifier) -> Any:
    try:
        known = {str(name).lower(): name for name in classifier.classes_}
        return [known[x.lower()] if x.lower() in known else classifier.classes_.dtype.type(float(x)) for x in labels]
    except ValueError as error:
        raise InputError(f"The --classifier's labels are numbers, and so must the new ones be: {error}.") from error
