"""Adapt a learner to a support set, and write the predictor as .pt2 or ONNX."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from datamodules import InputError
from fewshot.cli.support import Support
from fewshot.cli.support_options import support_parser
from fewshot.serving.classifier import Classifier
from fewshot.serving.export import check_exportable, exported, refuse_transduction


def main(command: str, arguments: Sequence[str]) -> int:
    parser = support_parser(command, __doc__)
    parser.add_argument("--output", type=Path, required=True, help="The .pt2 or .onnx file to write.")
    options = parser.parse_args(arguments)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    check_exportable(options.output)
    support = Support(options)
    support.outputs.claim(path := options.output)
    support.outputs.write(
        path, _of_task(support, path.suffix) if support.by_task else _of_estimator(support, path.suffix)
    )
    print(f"Wrote {options.output}")
    return support.finish()


def _of_task(support: Support, suffix: str) -> bytes:
    if support.trained["kind"] != "table":
        raise InputError("Of the runs that predict for each task, only one on a table's rows can be exported.")
    refuse_transduction(adapted := (groups := support.groups()).adapted())
    outputs = len(groups.classes) or 1  # Any variance is left out.

    def predict(x: Tensor) -> Tensor:
        return adapted(x.to(*adapted.learner.placement))[:, :outputs]

    return exported(predict, groups.classes, support.trained, suffix)


def _of_estimator(support: Support, suffix: str) -> bytes:
    fitted = (estimator := support.estimator()).fitted_
    refuse_transduction(fitted.head)
    preprocessing, embed = fitted.encoder.exported()
    if not isinstance(estimator, Classifier):
        return exported(lambda *x: fitted.head(embed(*x))[:, :1], [], preprocessing, suffix)
    classes, is_onnx = estimator.classes_.tolist(), suffix.lower() == ".onnx"
    if estimator.multilabel_:
        priors, about = torch.zeros(()), {"threshold": fitted.head.threshold}
    else:
        priors, about = estimator.log_priors(), {"least_familiarity": estimator.least_familiarity()}
    with_familiarity = is_onnx and not fitted.encoder.checkpoint

    def predict(*inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        logits = fitted.logits(features := embed(*inputs))
        logits = logits + priors.to(logits.dtype)
        return (logits, fitted.familiarity(features)) if with_familiarity else logits

    return exported(predict, classes, preprocessing, suffix, about)
