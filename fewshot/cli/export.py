"""Adapt a learner to a support set, and write the predictor as .pt2 or ONNX."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fewshot.cli.support import choose_learner, inputs_of, read_support, report_unreadable, support_parser
from fewshot.runs.outputs import claim
from fewshot.serving.export import METADATA_KEY, check_exportable, export


def main(command: str, arguments: Sequence[str]) -> int:
    parser = support_parser(command, __doc__)
    parser.add_argument("--output", type=Path, required=True, help="The .pt2 or .onnx file to write.")
    options = parser.parse_args(arguments)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    learner = choose_learner(options).float()
    check_exportable(learner, options.output)
    claim(options.output, METADATA_KEY.encode(), inputs_of(options))
    task = read_support(learner, options)
    assert learner.preprocessing is not None
    export(task.adapted, task.example, task.classes, learner.preprocessing, options.output)
    print(f"Wrote {options.output}")
    return report_unreadable(task.unreadable)
