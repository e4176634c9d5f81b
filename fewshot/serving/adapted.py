"""A trained learner as the encoder and the head of a `Classifier`."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules import InputError
from datamodules.sampling import nested
from datamodules.sampling.nested import Nested
from fewshot.adaptation.backbone import find_head
from fewshot.adaptation.task import Predictor
from fewshot.checks.transduction import mixes_rows
from fewshot.learners.base import MetaLearner
from fewshot.recipes.ownership import is_stock
from fewshot.runs.loading import find_checkpoint
from fewshot.serving.copies import Copies, find_copies
from fewshot.serving.encoders import Encoder, ImageReader
from fewshot.serving.head import Calibration
from fewshot.serving.held_out import HeldOut, leave_out
from fewshot.serving.rows import RowEncoder
from fewshot.serving.texts import TextEncoder

MOST_HELD_OUT = 100
# A transductive learner must see all queries at once, and one without a shared embedding all the support.
MOST_AT_ONCE = {"image": 2000, "text": 20_000, "features": 20_000}


def _may_mix(learner: MetaLearner) -> bool:
    """This package's own methods mix queries only where their normalisation says so."""
    return not is_stock(learner, ("fewshot.", "torch.nn.", "timm."))


def _shared_embedding(learner: MetaLearner, sample: Nested) -> Predictor | None:
    embedding = learner.shared_embedding()
    mixes = embedding and _may_mix(learner) and nested.length(sample) > 1 and mixes_rows(embedding, sample)
    return None if mixes else embedding


class RunEncoder(Encoder):
    """A run's preprocessing and, if all tasks share one, its embedding, so that each input is embedded once."""

    def __init__(
        self,
        checkpoint: Path | bytes,
        trust: Collection[str],
        embedded: bool = False,
        format: dict[str, Any] | None = None,
    ) -> None:
        source = BytesIO(checkpoint) if isinstance(checkpoint, bytes) else find_checkpoint(checkpoint)
        self.network = self.learner = MetaLearner.load_from_checkpoint(source, trust=trust)
        self.checkpoint = source.getvalue() if isinstance(source, BytesIO) else source.read_bytes()
        self.embedded = embedded
        #: A support set, and the network under its statistics.
        self._unadapted: tuple[Tensor, Predictor] | None = None
        self.preprocessing = record = self.learner.preprocessing or {}
        self.reader: Encoder
        if record.get("kind") == "image":
            self.reader = ImageReader(format or record)
        elif record.get("kind") == "text":
            self.reader = TextEncoder(record)
        elif record.get("kind") == "table":
            self.reader = RowEncoder(record, record["features"])
        else:
            raise InputError("This run was not trained on image files, texts or a table. Use fewshot.load in Python.")
        self.kind, self.chunk = self.reader.kind, self.reader.chunk

    def record(self) -> dict[str, Any]:
        format = {"format": self.reader.format.record()} if isinstance(self.reader, ImageReader) else {}
        return {"embedded": self.embedded} | format

    @property
    def title(self) -> str:
        return f"A trained run of {type(self.learner).__name__}"

    def use_cache(self, cached: bool) -> None:
        self.reader.use_cache(cached)

    def remarks(self) -> list[str]:
        return self.reader.remarks() if self.kind == "features" else []

    def measure(self, support: Sequence[Any], y: Tensor | None) -> None:
        if self.kind == "image":
            self.reader.measure(support, y)
        sample = []
        for item in support[:8]:
            with suppress(InputError):  # Reading it again will report that.
                sample.append(self.read(item))
        self.embedded = bool(sample and _shared_embedding(self.learner, self._inputs(sample)))
        if not self.embedded:
            self.refuse_too_many(len(support), "support")

    def require_classifier_of(self, kind: str) -> None:
        if self.preprocessing.get("target") or self.preprocessing.get("classes"):
            raise InputError(
                "This run predicts for each task of a table. Use `fewshot predict`, or fewshot.load in Python."
            )
        if kind != self.kind:
            wanted = "the rows of a table" if self.kind == "features" else f"{self.kind}s"
            raise InputError(f"This run takes {wanted}, and the inputs are not.")

    def refuse_too_many(self, count: int, role: str) -> None:
        if count > (most := MOST_AT_ONCE[self.kind]):
            raise InputError(
                f"This learner takes all {role} inputs at once, up to {most:,}, and there are {count:,}. Use fewer, "
                "or an inductive metric learner such as ProtoNet."
            )

    def read(self, item: Any) -> Any:
        return self.reader.read(item)

    def identity(self, item: Any) -> object:
        return self.reader.identity(item)

    def _inputs(self, items: Sequence[Any]) -> Tensor:
        return self.reader.embed(items).to(*self.learner.placement)

    def embed(self, items: Sequence[Any]) -> Tensor:
        return self.of_tensor(self._inputs(items))

    def head(
        self, x: Tensor, y: Tensor, calibration: Calibration | None = None, copies: Copies | None = None
    ) -> "Adapted":
        return Adapted(self.learner, x, y, self.embedded, copies)

    def space(self, features: Tensor, support: Tensor) -> Tensor:
        """Among a row's own numbers, or an image's features below any head."""
        if features.ndim > 2 and not self.embedded:
            if self._unadapted is None or self._unadapted[0] is not support:
                self._unadapted = support, self.learner.conditioned(support)
            head, seen = find_head(self.learner.network) if self.learner.needs_head else None, list[Tensor]()
            with head.register_forward_pre_hook(lambda _, x: seen.append(x[0])) if head else nullcontext():
                outputs = self._unadapted[1](features[:])  # The support set itself would skip the pass.
            features = seen[-1] if seen else outputs
        elif not self.embedded:
            return features.float() / (support.square().sum(1).mean().sqrt().item() or 1.0)
        return F.normalize(features.flatten(1).float())

    def exported(self) -> tuple[dict[str, Any], Callable[..., Tensor]]:
        if self.kind == "text":
            preprocessing, embed = self.reader.exported()
            return preprocessing, lambda *tokens: self.of_tensor(embed(*tokens))
        return self.record().get("format", self.preprocessing), self.of_tensor

    def of_tensor(self, inputs: Tensor) -> Tensor:
        embedding, inputs = self.embedded and self.learner.shared_embedding(), inputs.to(*self.learner.placement)
        return embedding(inputs) if embedding else inputs


class Adapted:
    """A learner adapted to a support set, which has been through its shared embedding if `embedded`."""

    def __init__(
        self, learner: MetaLearner, x: Nested, y: Tensor, embedded: bool = False, copies: Copies | None = None
    ) -> None:
        self.learner, self.x, self.y, self.copies = learner, x, y, copies
        self._adapt = learner.adapt_embedded if embedded else learner.adapt
        self._predict = self._adapt(x, y)
        mixes = _may_mix(learner) and len(y) > 1 and mixes_rows(self._predict, nested.take(x, slice(8)))
        #: Whether a query's prediction depends on the others that come with it.
        self.transductive = learner.transductive or mixes

    def __call__(self, queries: Tensor) -> Tensor:
        """Logits, or values in regression."""
        return self._predict(queries)

    def without(self, kept: Tensor, out: Tensor) -> Tensor:
        """The outputs for some support examples, after adapting to others."""
        return self._adapt(nested.take(self.x, kept), self.y[kept])(nested.take(self.x, out))

    @cached_property
    def held_out(self) -> HeldOut:
        return leave_out(self.y, self.without, 0 if self.transductive else MOST_HELD_OUT, MOST_HELD_OUT, self.copies)


@torch.no_grad()
def leave_one_out(learner: MetaLearner, support_x: Nested, support_y: Tensor) -> tuple[int, int]:
    """How many support examples the rest label rightly, and of how many: up to 100, and none if it is transductive.

    Examples:
        >>> x, y = torch.tensor([[0.0], [0.1], [5.0], [5.2]]), torch.tensor([0, 0, 1, 1])
        >>> fewshot.leave_one_out(fewshot.ProtoNet(torch.nn.Identity()), x, y)
        (4, 4)

    Args:
        learner: Any method that classifies.
        support_x: (examples, …) inputs.
        support_y: (examples,) labels from 0 to ways − 1.
    """
    if not learner.objective_for(support_y).classifies:
        raise InputError("Leave-one-out accuracy needs integer class labels.")
    x, y = nested.place((support_x, support_y), *learner.placement)
    embedding = _shared_embedding(learner, nested.take(x, slice(8)))
    x, copies = embedding(x) if embedding else x, None
    if isinstance(x, Tensor):
        copies = find_copies(x.flatten(1).float(), y, torch.arange(len(y)))
    rows, logits = Adapted(learner, x, y, bool(embedding), copies).held_out
    return int((logits.argmax(1) == y.cpu()[rows]).sum()), len(rows)
