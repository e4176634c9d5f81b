"""Everything that fitting a `Classifier` settles, and the one file that holds it."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from datamodules import InputError
from datamodules.storage.digests import digest_of
from fewshot.serving.encoders import Encoder, ImageEncoder, RowEncoder, TextEncoder
from fewshot.serving.held_out import HeldOut, familiarity
from fewshot.serving.tuning import Verdict, tunable

CLASSIFIER_FORMAT = 1
SIGNATURE = "fewshot.Classifier"
_ENCODERS = {"image": ImageEncoder, "text": TextEncoder, "features": RowEncoder}


@dataclass
class Fitted:
    """An encoder and a head, with the support set as they see it.

    Attributes:
        x: The examples' features.
        y: Their class numbers.
        names: Their paths or texts.
        held_out: The logits of examples that were left out.
        members: The familiarity of examples that were left out.
        columns: How the command line read the support table.
    """

    encoder: Encoder
    head: Any
    x: Tensor
    y: Tensor
    names: list[str]
    held_out: HeldOut
    members: Tensor
    verdict: Verdict | None = None
    columns: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._space = self.head.space(self.x)

    def answer(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and familiarity."""
        return self.head(features).cpu(), familiarity(self.head.space(features), self._space)

    def as_bytes(self, about: dict[str, Any]) -> bytes:
        """safetensors, with `about` and the rest as JSON. Of a published backbone, only tuned weights are stored."""
        encoder, tensors = self.encoder, {"x": self.x, "y": self.y, "members": self.members, **self.held_out._asdict()}
        if checkpoint := encoder.checkpoint:
            tensors["checkpoint"] = torch.from_numpy(np.frombuffer(checkpoint, np.uint8).copy())
        else:
            tensors["weights"] = self.head.weights
        if self.verdict and self.verdict.kept:
            tensors |= {f"tuned.{name}": weight for name, weight in tunable(encoder).items()}
        record = {
            "format": CLASSIFIER_FORMAT,
            "kind": encoder.kind,
            "encoder": encoder.record(),
            "checksum": _checksum(encoder),
            **{name: getattr(self, name) for name in ("names", "verdict", "columns")},
            "about": about,
        }
        plain = {name: x.detach().cpu().contiguous().clone() for name, x in tensors.items()}
        plain["record"] = torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8)
        return safetensors.torch.save(plain, {SIGNATURE: _digest(plain)})

    @classmethod
    @torch.no_grad()
    def from_bytes(
        cls, data: bytes, name: object, trust: Collection[str], device: torch.device
    ) -> tuple["Fitted", dict[str, Any]]:
        """The inverse of `as_bytes`. `name` stands for the file in an error."""
        try:
            tensors = safetensors.torch.load(data)
            record = json.loads(tensors["record"].numpy().tobytes())
            if record["format"] <= CLASSIFIER_FORMAT and _digest(tensors).encode() not in data:
                raise ValueError("checksum")
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise InputError(f"{name} is damaged, or is not a saved classifier. Fit and save it again.") from error
        if record["format"] > CLASSIFIER_FORMAT:
            raise InputError(f"{name} has format {record['format']}, which needs a newer fewshot. Upgrade the package.")
        encoder: Encoder
        if "checkpoint" in tensors:
            from fewshot.serving.adapted import RunEncoder  # Lightning is slow to import.

            encoder = RunEncoder(tensors["checkpoint"].numpy().tobytes(), trust, **record["encoder"])
        else:
            encoder = _ENCODERS[record["kind"]](**record["encoder"])
        tuned = {key.removeprefix("tuned."): x for key, x in tensors.items() if key.startswith("tuned.")}
        if tuned:
            encoder.network.load_state_dict(tuned, strict=False)
        if not math.isclose(_checksum(encoder), record["checksum"], rel_tol=1e-7):
            raise InputError(
                f"{record['encoder']['backbone']} has other weights than when {name} was saved. Fit it again."
            )
        encoder.network.to(device)
        x, y = tensors["x"].to(encoder.device), tensors["y"].to(encoder.device)
        held_out, verdict = (
            HeldOut(tensors["rows"], tensors["outputs"]),
            record["verdict"] and Verdict(*record["verdict"]),
        )
        head = encoder.head(x, y, tensors.get("weights"))
        fitted = cls(encoder, head, x, y, record["names"], held_out, tensors["members"], verdict, record["columns"])
        return fitted, record["about"]


def _digest(tensors: dict[str, Tensor]) -> str:
    return digest_of(*(tensors[name].flatten().view(torch.uint8).numpy().tobytes() for name in sorted(tensors)))


def _checksum(encoder: Encoder) -> float:
    """Features of two versions of a backbone cannot be compared."""
    return sum(weight.abs().sum(dtype=torch.float64).item() for weight in encoder.network.parameters())
