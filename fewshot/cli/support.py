"""The options that `predict` and `export` share: a learner, and the examples to adapt it to."""

import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from datamodules import InputError
from datamodules.sources.table import TableFormat
from datamodules.storage.images import ImageFormat, class_folders
from fewshot.cli.arguments import TRUST_HELP, Parser
from fewshot.learners.base import MetaLearner
from fewshot.networks.pretrained import DEFAULT_BACKBONE
from fewshot.recipes.building import flatten
from fewshot.runs.checkpoints import load
from fewshot.runs.folder import RunFolder
from fewshot.runs.options import refuse
from fewshot.serving.adapted import untrained_learner
from fewshot.serving.images import ImageTask

if TYPE_CHECKING:
    from fewshot.serving.tables import TableTask

SOME_UNREADABLE = 1


def support_parser(command: str, description: str | None) -> Parser:
    parser = Parser(command, description)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--run_dir", help="A trained run. Without one, a pretrained backbone is used.")
    source.add_argument("--backbone", default=DEFAULT_BACKBONE, help="A timm model (default: %(default)s).")
    parser.add_argument("--support", type=Path, required=True, help="A folder of class folders, or a table.")
    parser.add_argument("--trust", action="append", default=[], metavar="MODULE", help=TRUST_HELP)
    parser.add_argument("--encoding", default="utf-8-sig", help="The text encoding of CSV tables.")
    parser.add_argument("--decimal", choices=[".", ","], help="The tables' decimal mark, if in doubt.")
    return parser


def inputs_of(options: Namespace) -> list[Path | str | None]:
    """The support set, and the data that the run was trained on."""
    with suppress(InputError):
        return [options.support, options.run_dir and flatten(RunFolder(options.run_dir).read_config()).get("data.root")]
    return [options.support]


def choose_learner(options: Namespace) -> MetaLearner:
    if options.trust and not options.run_dir:
        refuse("trust", "there is no --run_dir")
    if options.support.is_dir() and (options.decimal or options.encoding != "utf-8-sig"):
        refuse("decimal" if options.decimal else "encoding", "it is for tables, and --support is a folder")
    if options.run_dir:
        return load(options.run_dir, trust=options.trust)
    if options.support.is_file():
        raise InputError("--support is a file. Tables need a --run_dir, and images a folder of class folders.")
    class_folders(options.support)  # A mistake here should not cost a download.
    learner = untrained_learner(options.backbone)
    learner.preprocessing = ImageFormat(int(learner.network.size)).record()  # type: ignore[arg-type]
    return learner


def read_support(learner: MetaLearner, options: Namespace) -> "ImageTask | TableTask":
    if not (record := learner.preprocessing):
        raise InputError("This run was not trained on image files or a table. Use fewshot.load in Python.")
    if record["kind"] == "image":
        return ImageTask(learner, ImageFormat.from_record(record), options.support)
    from fewshot.serving.tables import TableTask  # pandas is slow to import.

    return TableTask(learner, TableFormat.from_record(record), options.support, options.encoding, options.decimal)


def report_unreadable(messages: list[str]) -> int:
    """Name each image that was passed over, and return the exit status."""
    for message in messages:
        print(f"fewshot: {message}", file=sys.stderr)
    return SOME_UNREADABLE if messages else 0
