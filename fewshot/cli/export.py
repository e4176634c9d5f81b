"""Adapt a learner to a support set, and write the predictor as .pt2 or ONNX."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fewshot.cli.support import Support, support_parser
from fewshot.runs.outputs import claim
from fewshot.serving.export import METADATA_KEY, check_exportable, export, refuse_transduction


def main(command: str, arguments: Sequence[str]) -> int:
    parser = support_parser(command, __doc__)
    parser.add_argument("--output", type=Path, required=True, help="The .pt2 or .onnx file to write.")
    options = parser.parse_args(arguments)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    check_exportable(options.output)
    support = Support(options)
    claim(options.output, METADATA_KEY.encode(), support.inputs)
    if support.regresses:
        refuse_transduction(adapted := support.regression().adapted())
        export(lambda x: adapted(x.to(*adapted.learner.placement)), [], support.trained, options.output)
    else:
        classifier = support.classifier()
        refuse_transduction(head := classifier.fitted_.head)
        preprocessing, embed = classifier.fitted_.encoder.exported()
        export(lambda x: head(embed(x)), classifier.classes_.tolist(), preprocessing, options.output)
    print(f"Wrote {options.output}")
    return support.finish()
