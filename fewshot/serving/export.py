"""An adapted predictor as a file that runs without this package."""

import io
import json
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import InputError
from datamodules.storage.files import atomic_write
from fewshot.serving.adapted import Adapted, require_finite

METADATA_KEY = "fewshot.json"


class _Predictor(nn.Module):
    """A table's scaling is built in, so that it takes and gives the table's own units."""

    def __init__(self, adapted: Adapted, preprocessing: dict[str, Any]) -> None:
        super().__init__()
        self.adapted, self.preprocessing = adapted, preprocessing

    def forward(self, inputs: Tensor) -> Tensor:
        if self.preprocessing["kind"] != "table":
            return self.adapted.predict(inputs).float()
        mean, deviation = (torch.tensor(self.preprocessing[key], dtype=inputs.dtype) for key in ("mean", "deviation"))
        width = len(self.preprocessing["features"])
        outputs = self.adapted.predict((inputs - mean[:width]) / deviation[:width]).to(inputs.dtype)
        return outputs * deviation[width:] + mean[width:] if self.preprocessing["target"] else outputs


def _refuse_transduction(predictor: Any) -> None:
    if predictor.transductive:
        raise InputError(
            "This learner is transductive: a query's prediction depends on the other queries in its batch, so "
            "there is no fixed predictor to export. Train with --model.normalisation support."
        )


def check_exportable(learner: Any, path: Path) -> None:
    _refuse_transduction(learner)
    if path.suffix.lower() not in (".pt2", ".onnx"):
        raise InputError(f"--output must end in .pt2 or .onnx, but is {path}.")
    if path.suffix.lower() == ".onnx" and not find_spec("onnxscript"):
        raise InputError("ONNX export needs the `onnx` extra. In a clone of fewshot: pip install '.[onnx]'")


def export(adapted: Adapted, example: Tensor, classes: list[str], preprocessing: dict[str, Any], path: Path) -> None:
    """Write `.pt2` or ONNX for any batch size, with the class names and the preprocessing as metadata."""
    _refuse_transduction(adapted)
    require_finite(adapted(adapted.sample), lambda row: f"support example {row + 1}")
    record = {"classes": classes, "output": "logits" if classes else "values", "preprocessing": preprocessing}
    metadata = json.dumps(
        record | {"input_shape": list(example.shape[1:]), "dtype": str(example.dtype).removeprefix("torch.")}
    )
    predictor = _Predictor(adapted, preprocessing).eval()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        predictor(example)  # The support's statistics are computed on first use, and must become constants.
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
