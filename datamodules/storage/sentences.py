"""Embedding whole texts with a sentence-transformers model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.errors import InputError, warn_once
from datamodules.storage.digests import digest_of
from datamodules.storage.embeddings import EmbeddingCache, weights_digest
from datamodules.storage.hub import MULTILINGUAL_BACKBONE, loading
from datamodules.storage.names import composed
from datamodules.storage.notices import Notices

MAX_CHARACTERS = 1_000_000
_CHARACTERS_PER_BATCH = 4096
_SPARE_TOKENS = 8  # A piece that starts within a word can take a few more tokens than it did in its text.
_PIECES_WHILE_TUNING = 4
_TEXTS_SAMPLED, _CHARACTERS_SAMPLED = 500, 2000


@dataclass(frozen=True)
class TextFormat:
    """How texts become vectors, which prediction must repeat.

    Attributes:
        backbone: A model's name, perhaps as `name@revision`, or its folder.
        prompt: What goes before each text. By default, the model's own default prompt.
        identity: A digest of the model's weights, vocabulary and pooling, once it has been loaded.
        whole: Whether a long text is read in pieces, rather than cut at the model's limit.
        dimensions: How many dimensions are kept. By default, the model's `truncate_dim`.
    """

    backbone: str
    prompt: str | None = None
    identity: str | None = None
    whole: bool = True
    dimensions: int | None = None
    notices: Notices = field(default_factory=Notices)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "TextFormat":
        given = {"whole": False} | {key: x for key, x in record.items() if key in cls.__dataclass_fields__}
        return cls(**given | {"notices": Notices(**record.get("notices", {}))})  # type: ignore[arg-type]

    def record(self) -> dict[str, Any]:
        return {"kind": "text", **asdict(self)}


class Coverage(NamedTuple):
    """What a tokeniser knows of some texts.

    Attributes:
        words: The share of their characters that lie in words which are one known token.
        blind: The share of the texts that have a token which is unknown to it.
    """

    words: float
    blind: float

    @property
    def is_poor(self) -> bool:
        """English prose has 0.8 or more of its `words` known to an English tokeniser, and other languages under 0.6."""
        return self.words < 0.7 or self.blind > 0.02

    def __str__(self) -> str:
        unknown = f", with unknown tokens in {self.blind:.0%} of the texts" if self.blind >= 0.005 else ""
        return f"its tokeniser knows {self.words:.0%} of the text as whole words{unknown}"


def checked_text(text: object) -> str:
    """A text as it is embedded, or an error that says why it cannot be."""
    if not (isinstance(text, str) and text.strip()):
        raise InputError(f"Each input must be a text that is not empty, and one is {text!r:.60}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"A text is limited to {MAX_CHARACTERS:,} characters, and {text!r:.40} has {len(text):,}.")
    return composed(text.strip())


class SentenceModel:
    """A frozen model on the CPU. No code from its folder is run, and one that has changed is refused."""

    #: Whether to use the cache of embeddings, which a model that is being tuned must not.
    cached = True

    def __init__(self, format: TextFormat) -> None:
        if not find_spec("sentence_transformers"):
            raise InputError("Text needs the `text` extra. In a clone of fewshot: pip install '.[text]'")
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging

        logging.disable_progress_bar()
        name, _, revision = (
            (format.backbone, "", "") if Path(format.backbone).exists() else format.backbone.partition("@")
        )
        with loading(format.backbone):
            model = SentenceTransformer(name, device="cpu", trust_remote_code=False, revision=revision or None)
        self.network: Any = model.float().eval().requires_grad_(False)
        if format.identity not in (None, identity := self._identity()):
            raise InputError(
                f"{format.backbone} has other weights or settings than it had in training or fitting. Name the same "
                "model, with its revision as NAME@REVISION, or fit again."
            )
        prompt = model.prompts.get(model.default_prompt_name or "") if format.prompt is None else format.prompt
        self.format = replace(
            format, identity=identity, prompt=prompt, dimensions=format.dimensions or model.truncate_dim
        )

    def _identity(self) -> str:
        # No embedding passes through a pooler, whose weights are random if the model's files lack them.
        weights = (x for name, x in self.network.named_parameters() if ".pooler." not in name)
        pooling = [getattr(module, "pooling_mode", None) for module in self.network]
        settings = sorted(self.network.tokenizer.get_vocab().items()), self.network.max_seq_length, pooling
        return digest_of(*weights_digest(weights), ascii(settings).encode())

    def _tokens(self, texts: Sequence[str]) -> Any:
        return self.network.tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)

    def coverage(self, texts: Sequence[str]) -> Coverage:
        """Measured on a sample. A tokeniser that cannot say where its tokens are is taken to know everything."""
        if not (texts and getattr(tokeniser := self.network.tokenizer, "is_fast", False)):
            return Coverage(1, 0)
        texts = [
            self.format.notices.removed(x)[:_CHARACTERS_SAMPLED] for x in texts[:: 1 + len(texts) // _TEXTS_SAMPLED]
        ]
        tokens, known, total = self._tokens(texts), 0, 0
        for i, (ids, spans) in enumerate(zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)):
            words, lengths = np.array(tokens.word_ids(i), int), np.array([end - start for start, end in spans], int)
            total += lengths.sum()
            known += lengths[(np.bincount(words)[words] == 1) & (np.array(ids) != tokeniser.unk_token_id)].sum()
        blind = np.mean([tokeniser.unk_token_id in ids for ids in tokens["input_ids"]])
        return Coverage(float(known / max(total, 1)), float(blind))

    def _pieces(self, text: str) -> list[str]:
        """Parts of equal length that each fit the model."""
        limit, prompt = self.network.max_seq_length or math.inf, self.format.prompt or ""
        if not self.format.whole or len(f"{prompt}{text}".encode()) + _SPARE_TOKENS <= limit:
            return [text]
        before, spans = self._tokens([prompt, text])["offset_mapping"]
        room = limit - len(before) - self.network.tokenizer.num_special_tokens_to_add()
        if len(spans) <= room:
            return [text]
        count = math.ceil(len(spans) / max(1, room - _SPARE_TOKENS))
        cuts = [0, *(spans[i * len(spans) // count][0] for i in range(1, count)), len(text)]
        pieces = [text[start:end] for start, end in pairwise(cuts)]
        return pieces[:: math.ceil(count / _PIECES_WHILE_TUNING)] if torch.is_grad_enabled() else pieces

    def embed(self, texts: Sequence[str], warn: bool = True) -> Tensor:
        """A unit vector for each text: the mean over its pieces. With `warn`, say if one is mostly unknown tokens."""
        texts, format, device = list(map(self.format.notices.removed, texts)), self.format, self.network.device
        if warn:
            self._warn_if_blind(texts)
        if not self.cached:
            return self._computed(texts)
        precision = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        cache = EmbeddingCache(format.identity, format.prompt, format.whole, format.dimensions, precision)
        contents = [text.encode(errors="surrogatepass") for text in texts]
        return cache.embedded(contents, lambda new: self._computed([texts[i] for i in new])).to(device)

    def _computed(self, texts: Sequence[str]) -> Tensor:
        parts = list(map(self._pieces, texts))
        pieces, vectors = [piece for part in parts for piece in part], []
        for batch in (batches := list(_by_length(pieces))):
            tokens = self.network.preprocess([pieces[i] for i in batch], prompt=self.format.prompt)
            placed = {key: x.to(self.network.device) if isinstance(x, Tensor) else x for key, x in tokens.items()}
            vectors.append(F.normalize(self.network(placed)["sentence_embedding"][:, : self.format.dimensions].float()))
        owners = torch.tensor(list(map(len, parts))).to(vectors[0].device)
        owners = torch.arange(len(texts)).to(owners).repeat_interleave(owners)[[i for batch in batches for i in batch]]
        return F.normalize(
            vectors[0].new_zeros(len(texts), vectors[0].shape[1]).index_add(0, owners, torch.cat(vectors))
        )

    def _warn_if_blind(self, texts: Sequence[str]) -> None:
        if (unknown := getattr(tokeniser := self.network.tokenizer, "unk_token_id", None)) is None:
            return
        starts = [text[:_CHARACTERS_SAMPLED] for text in texts]
        tokens = tokeniser(starts, add_special_tokens=False, verbose=False)["input_ids"]
        if any(2 * ids.count(unknown) >= len(ids) for ids in tokens):
            warn_once(
                f"To {self.format.backbone}, half or more of some texts is unknown tokens, so it cannot tell them "
                f"apart. Choose a backbone that knows their script, such as {MULTILINGUAL_BACKBONE}."
            )


def _by_length(texts: Sequence[str]) -> Iterator[list[int]]:
    """The positions of texts of like length, so that little of a batch is padding."""
    batch: list[int] = []
    for i in sorted(range(len(texts)), key=lambda i: -len(texts[i])):
        longest = len(texts[batch[0]]) if batch else 0
        if batch and (longest * len(batch) > _CHARACTERS_PER_BATCH or longest > 2 * len(texts[i]) + 20):
            yield batch
            batch = []
        batch.append(i)
    yield batch
