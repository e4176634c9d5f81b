"""Adapt a learner to a support set, and write the predictor as .pt2 or ONNX."""

import logging
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from datamodules import InputError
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
    if support.by_task:
        if support.trained["kind"] != "table":
            raise InputError("Of the runs that predict for each task, only one on a table's rows can be exported.")
        refuse_transduction(adapted := (groups := support.groups()).adapted())
        outputs = len(groups.classes) or 1  # Any variance is left out.

        def predict(x: Tensor) -> Tensor:
            return adapted(x.to(*adapted.learner.placement))[:, :outputs]

        file = exported(predict, groups.classes, support.trained, path.suffix)
    else:
        fitted = (classifier := support.classifier()).fitted_
        refuse_transduction(fitted.head)
        preprocessing, embed = fitted.encoder.exported()
        file = exported(lambda x: fitted.logits(embed(x)), classifier.classes_.tolist(), preprocessing, path.suffix)
    support.outputs.write(path, file)
    print(f"Wrote {options.output}")
    return support.finish()
