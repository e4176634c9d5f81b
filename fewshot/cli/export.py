"""Adapt a learner to a support set, and write the predictor as .pt2 or ONNX."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fewshot.cli.support import Support, support_parser
from fewshot.serving.export import check_exportable, exported, refuse_transduction


def main(command: str, arguments: Sequence[str]) -> int:
    parser = support_parser(command, __doc__)
    parser.add_argument("--output", type=Path, required=True, help="The .pt2 or .onnx file to write.")
    options = parser.parse_args(arguments)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    check_exportable(options.output)
    support = Support(options)
    support.outputs.claim(path := options.output)
    if support.regresses:
        refuse_transduction(adapted := support.regression().adapted())
        file = exported(lambda x: adapted(x.to(*adapted.learner.placement)), [], support.trained, path.suffix)
    else:
        fitted = (classifier := support.classifier()).fitted_
        refuse_transduction(fitted.head)
        preprocessing, embed = fitted.encoder.exported()
        file = exported(lambda x: fitted.logits(embed(x)), classifier.classes_.tolist(), preprocessing, path.suffix)
    support.outputs.write(path, file)
    print(f"Wrote {options.output}")
    return support.finish()
