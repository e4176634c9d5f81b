"""An adapted predictor as a file that runs without this package."""

import io
import json
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import InputError
from datamodules.sampling import nested
from datamodules.tables.format import TableFormat
from fewshot.serving.inputs import require_finite

METADATA_KEY = "fewshot.json"
Predict = Callable[..., Any]


class _Predictor(nn.Module):
    """A table's scaling is built in, so that it takes and gives the table's own units."""

    def __init__(self, predict: Predict, preprocessing: dict[str, Any]) -> None:
        super().__init__()
        self.predict, self.preprocessing = predict, preprocessing

    def forward(self, inputs: Tensor) -> Any:
        if self.preprocessing["kind"] != "table":
            return nested.each(Tensor.float, self.predict(inputs))
        format = TableFormat.from_record(self.preprocessing)
        outputs = nested.each(lambda x: x.to(inputs.dtype), self.predict(format.scaled(inputs)))
        return outputs * format.deviation[-1] + format.mean[-1] if format.target else outputs


class _TextPredictor(_Predictor):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:  # type: ignore[override]
        return nested.each(Tensor.float, self.predict(input_ids, attention_mask))


def _example(preprocessing: dict[str, Any]) -> Tensor:
    if preprocessing["kind"] == "image":
        return torch.zeros(2, preprocessing["channels"], preprocessing["size"], preprocessing["size"])
    mean, deviation = (torch.tensor(preprocessing[key], dtype=torch.float64) for key in ("mean", "deviation"))
    # A feature such as a timestamp would lose its differences in float32, before it could be centred.
    offset = (mean.abs() > (1000 * deviation).clamp_max(2**24)).any()
    return mean[: len(mean) - bool(preprocessing["target"])].repeat(2, 1).to(torch.float64 if offset else torch.float32)


def refuse_transduction(predictor: Any) -> None:
    if predictor.transductive:
        raise InputError(
            "This learner is transductive: a query's prediction depends on the other queries in its batch, so "
            "there is no fixed predictor to export. Train with --model.normalisation support."
        )


def check_exportable(path: Path) -> None:
    if path.suffix.lower() not in (".pt2", ".onnx"):
        raise InputError(f"--output must end in .pt2 or .onnx, but is {path}.")
    if path.suffix.lower() == ".onnx" and not find_spec("onnxscript"):
        raise InputError("ONNX export needs the `onnx` extra. In a clone of fewshot: pip install '.[onnx]'")


def exported(
    predict: Predict,
    classes: list[str],
    preprocessing: dict[str, Any],
    suffix: str,
    about: dict[str, Any] | None = None,
) -> bytes:
    """A `.pt2` or `.onnx` file for any batch size, with the class names, the preprocessing and `about` as metadata.

    Args:
        predict: It gives logits or values and, if it gives a pair, then the familiarity.
    """
    output = "logits" if classes else "values"
    record: dict[str, Any] = {"classes": classes, "output": output, "preprocessing": preprocessing, **(about or {})}
    batch = torch.export.Dim("batch", max=2**31 - 1)  # With no bound, torch 2.6 cannot prove that a slice is whole.
    if preprocessing["kind"] == "text":
        predictor: _Predictor = _TextPredictor(predict, preprocessing)
        mask = torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])  # With no padding, the model would leave out the mask.
        examples = {"input_ids": torch.ones_like(mask), "attention_mask": mask}
        shapes: dict[str, Any] = {name: {0: batch, 1: torch.export.Dim.AUTO} for name in examples}  # type: ignore[attr-defined]
    else:
        predictor, example = _Predictor(predict, preprocessing), _example(preprocessing)
        record |= {"input_shape": list(example.shape[1:]), "dtype": str(example.dtype).removeprefix("torch.")}
        examples, shapes = {"inputs": example}, {"inputs": {0: batch}}
    metadata = json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None))  # JSON has no infinity.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        # The support's statistics are computed on first use, and must become constants.
        outputs = nested.tensors(predictor.eval()(*examples.values()))
        require_finite(outputs[0], lambda _: "a blank input")
        program = torch.export.export(predictor, tuple(examples.values()), dynamic_shapes=shapes, strict=False)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds this machine's paths.
        buffer = io.BytesIO()
        if suffix.lower() == ".pt2":
            torch.export.save(program, buffer, extra_files={METADATA_KEY: metadata})
        else:
            names = {"input_names": list(examples), "output_names": [output, "familiarity"][: len(outputs)]}
            converted = torch.onnx.export(program, dynamic_shapes=shapes, verbose=False, **names)  # type: ignore[arg-type]
            assert converted is not None
            converted.model.metadata_props[METADATA_KEY] = metadata
            buffer.write(converted.model_proto.SerializeToString())
    return buffer.getvalue()
