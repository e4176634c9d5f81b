"""The one file that holds a fitted classifier or regressor: safetensors, with a record in JSON."""

import json
import math
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from datamodules import InputError
from datamodules.storage.digests import digest_of
from fewshot.serving.copies import Ties
from fewshot.serving.encoders import Encoder
from fewshot.serving.fitted import Fitted, FittedValues
from fewshot.serving.head import Calibration
from fewshot.serving.held_out import HeldOut
from fewshot.serving.images import ImageEncoder
from fewshot.serving.mixed import RowsWithText
from fewshot.serving.names import NamedHead
from fewshot.serving.rows import RowEncoder
from fewshot.serving.texts import TextEncoder
from fewshot.serving.tuning import TuningResult, tunable

CLASSIFIER_FORMAT = 2
_DIGEST_KEY = "fewshot.Classifier"
Record = dict[str, Any]
Tensors = dict[str, Tensor]
_ENCODERS: dict[str, Any] = {"image": ImageEncoder, "text": TextEncoder, "features": RowEncoder}


def to_bytes(fitted: Fitted | FittedValues, about: Record) -> bytes:
    """`about` is whatever else the caller needs. Of a published backbone, only tuned weights are stored."""
    encoder = fitted.encoder
    tensors = {name: getattr(fitted, name) for name in ("x", "y", "name_vectors")} | _under(
        "encoder", encoder.tensors()
    )
    if isinstance(fitted, FittedValues):
        tensors |= {"settings": fitted.settings, "chosen": fitted.chosen}
    else:
        tensors |= _tensors_of_classes(fitted)
    record = {
        "format": CLASSIFIER_FORMAT,
        "kind": encoder.kind,
        "encoder": encoder.record(),
        "checksum": _checksum(encoder),
        **{name: getattr(fitted, name, None) for name in ("names", "verdict", "columns")},
        "about": about,
    }
    plain = {name: x.detach().cpu().contiguous().clone() for name, x in tensors.items() if x is not None}
    plain["record"] = torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8)
    return safetensors.torch.save(plain, {_DIGEST_KEY: _digest(plain)})


def _tensors_of_classes(fitted: Fitted) -> Tensors:
    tensors = {name: getattr(fitted, name) for name in ("members", "may_coincide", "chosen")}
    tensors |= fitted.held_out._asdict() | _under("ties", fitted.ties._asdict())
    if fitted.encoder.checkpoint:
        tensors["checkpoint"] = torch.from_numpy(np.frombuffer(fitted.encoder.checkpoint, np.uint8).copy())
    else:
        tensors |= fitted.head.calibration._asdict()
    if fitted.verdict and fitted.verdict.kept:
        tensors |= _under("tuned", tunable(fitted.encoder))
    return tensors


@torch.no_grad()
def from_bytes(
    data: bytes, name: object, trust: Collection[str], device: torch.device
) -> tuple[Fitted | FittedValues, Record]:
    """The inverse of `to_bytes`. `name` stands for the file in an error."""
    try:
        tensors = safetensors.torch.load(data)
        record = json.loads(tensors["record"].numpy().tobytes())
        if record["format"] <= CLASSIFIER_FORMAT and _digest(tensors).encode() not in data:
            raise ValueError("checksum")
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{name} is damaged, or is not a saved classifier. Fit and save it again.") from error
    if record["format"] > CLASSIFIER_FORMAT:
        raise InputError(f"{name} has format {record['format']}, which needs a newer fewshot. Upgrade the package.")
    if record["format"] == 1:
        _migrate_format_1(record, tensors)
    encoder = _encoder(record, tensors, trust)
    encoder.network.load_state_dict(_within("tuned", tensors), strict=False)
    if not math.isclose(_checksum(encoder), record["checksum"], rel_tol=1e-7):
        raise InputError(f"The backbone has other weights than when {name} was saved. Fit it again.")
    encoder.network.to(device)
    x, y = tensors["x"].to(encoder.device), tensors["y"].to(encoder.device)
    names = tensors["name_vectors"].to(x.device) if "name_vectors" in tensors else None
    if "members" not in tensors:
        values = FittedValues(encoder, x, y, record["names"], names, tensors.get("settings"), record["columns"])
        values.chosen = tensors["chosen"]
        return values, record["about"]
    calibration = (
        Calibration(tensors["weights"], *map(tensors.get, Calibration._fields[1:])) if "weights" in tensors else None
    )
    if names is not None and "mixture" in tensors:
        head = NamedHead(x, y, names, encoder.kind, calibration)
    else:
        head = encoder.head(x, y, calibration)
    fitted = Fitted(
        encoder,
        head,
        x,
        y,
        record["names"],
        HeldOut(tensors["rows"], tensors["outputs"]),
        tensors["members"],
        Ties(**_within("ties", tensors)),
        tensors["may_coincide"],
        names,
        tensors["chosen"],
        record["verdict"] and TuningResult(*record["verdict"]),
        record["columns"],
    )
    return fitted, record["about"]


def holds_regressor(path: Path) -> bool:
    """False too for a damaged file, which loading will report."""
    with suppress(safetensors.SafetensorError, OSError), safetensors.safe_open(path, "pt") as file:
        return "settings" in file.keys()  # noqa: SIM118
    return False


def _encoder(record: Record, tensors: Tensors, trust: Collection[str]) -> Encoder:
    if "checkpoint" in tensors:
        from fewshot.serving.adapted import RunEncoder  # Lightning is slow to import.

        return RunEncoder(tensors["checkpoint"].numpy().tobytes(), trust, **record["encoder"])
    kind: Any = RowsWithText if "texts" in record["encoder"] else _ENCODERS[record["kind"]]
    return kind(**record["encoder"], **_within("encoder", tensors))


def _migrate_format_1(record: Record, tensors: Tensors) -> None:
    """It had no ties, cut long texts, and kept a table's columns apart from their scaling."""
    encoder, columns = record["encoder"], record["columns"].pop("features", None)
    nothing = torch.empty(0)
    tensors |= _under("ties", Ties(nothing, nothing, torch.tensor(0.0))._asdict())
    tensors["may_coincide"] = torch.full(tensors["y"].shape, record["kind"] == "features")
    tensors["chosen"] = torch.zeros_like(tensors["may_coincide"])
    if "checkpoint" in tensors:
        return
    if record["kind"] == "text":
        record["encoder"] = {"format": encoder | {"whole": False, "dimensions": tensors["x"].shape[1]}}
    elif record["kind"] == "features":
        positions = list(map(str, range(len(encoder["mean"]))))
        columns = columns or {"features": record["about"].get("feature_names_in_", [positions])[0]}
        record["encoder"] = {"format": columns | encoder, "names": columns["features"]}


def _under(prefix: str, tensors: dict[str, Any]) -> Tensors:
    return {f"{prefix}.{name}": x for name, x in tensors.items()}


def _within(prefix: str, tensors: Tensors) -> Tensors:
    return {name.partition(".")[2]: x for name, x in tensors.items() if name.startswith(f"{prefix}.")}


def _digest(tensors: Tensors) -> str:
    return digest_of(*(tensors[name].flatten().numpy().tobytes() for name in sorted(tensors)))


def _checksum(encoder: Encoder) -> float:
    """A sum and not a digest, since resizing a backbone's position embedding rounds differently on each machine."""
    return sum(weight.abs().sum(dtype=torch.float64).item() for weight in encoder.network.parameters())
