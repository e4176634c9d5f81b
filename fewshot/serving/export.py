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
from datamodules.tables.format import TableFormat
from fewshot.serving.inputs import require_finite

METADATA_KEY = "fewshot.json"


class _Predictor(nn.Module):
    """A table's scaling is built in, so that it takes and gives the table's own units."""

    def __init__(self, predict: Callable[[Tensor], Tensor], preprocessing: dict[str, Any]) -> None:
        super().__init__()
        self.predict, self.preprocessing = predict, preprocessing

    def forward(self, inputs: Tensor) -> Tensor:
        if self.preprocessing["kind"] != "table":
            return self.predict(inputs).float()
        format = TableFormat.from_record(self.preprocessing)
        outputs = self.predict(format.scaled(inputs)).to(inputs.dtype)
        return outputs * format.deviation[-1] + format.mean[-1] if format.target else outputs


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
    predict: Callable[[Tensor], Tensor], classes: list[str], preprocessing: dict[str, Any], suffix: str
) -> bytes:
    """A `.pt2` or `.onnx` file for any batch size, with the class names and the preprocessing as metadata."""
    example = _example(preprocessing)
    record: dict[str, Any] = {
        "classes": classes,
        "output": "logits" if classes else "values",
        "preprocessing": preprocessing,
    }
    record |= {"input_shape": list(example.shape[1:]), "dtype": str(example.dtype).removeprefix("torch.")}
    metadata = json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None))  # JSON has no infinity.
    predictor = _Predictor(predict, preprocessing).eval()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        # The support's statistics are computed on first use, and must become constants.
        require_finite(predictor(example), lambda _: "a blank input")
        shapes = {"inputs": {0: torch.export.Dim("batch")}}
        program = torch.export.export(predictor, (example,), dynamic_shapes=shapes, strict=False)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds this machine's paths.
        buffer = io.BytesIO()
        if suffix.lower() == ".pt2":
            torch.export.save(program, buffer, extra_files={METADATA_KEY: metadata})
        else:
            names = {"input_names": ["inputs"], "output_names": [record["output"]]}
            converted = torch.onnx.export(program, dynamic_shapes=shapes, verbose=False, **names)  # type: ignore[arg-type]
            assert converted is not None
            converted.model.metadata_props[METADATA_KEY] = metadata
            buffer.write(converted.model_proto.SerializeToString())
    return buffer.getvalue()
