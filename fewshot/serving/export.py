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
from datamodules.storage.files import atomic_write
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
        mean, deviation = (torch.tensor(self.preprocessing[key], dtype=inputs.dtype) for key in ("mean", "deviation"))
        width = len(mean) - bool(self.preprocessing["target"])
        scaled = torch.where(inputs.isnan(), 0, (inputs - mean[:width]) / deviation[:width])
        outputs = self.predict(scaled.float()).to(inputs.dtype)
        return outputs * deviation[width:] + mean[width:] if self.preprocessing["target"] else outputs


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


def export(predict: Callable[[Tensor], Tensor], classes: list[str], preprocessing: dict[str, Any], path: Path) -> None:
    """Write `.pt2` or ONNX for any batch size, with the class names and the preprocessing as metadata."""
    example = _example(preprocessing)
    record = {"classes": classes, "output": "logits" if classes else "values", "preprocessing": preprocessing}
    metadata = json.dumps(
        record | {"input_shape": list(example.shape[1:]), "dtype": str(example.dtype).removeprefix("torch.")}
    )
    predictor = _Predictor(predict, preprocessing).eval()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        # The support's statistics are computed on first use, and must become constants.
        require_finite(predictor(example), lambda _: "a blank input")
        shapes = {"inputs": {0: torch.export.Dim("batch")}}
        program = torch.export.export(predictor, (example,), dynamic_shapes=shapes, strict=False)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds this machine's paths.
        buffer = io.BytesIO()
        if path.suffix.lower() == ".pt2":
            torch.export.save(program, buffer, extra_files={METADATA_KEY: metadata})
        else:
            names = {"input_names": ["inputs"], "output_names": [record["output"]]}
            converted = torch.onnx.export(program, dynamic_shapes=shapes, verbose=False, **names)  # type: ignore[arg-type]
            assert converted is not None
            converted.model.metadata_props[METADATA_KEY] = metadata
            buffer.write(converted.model_proto.SerializeToString())
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())
