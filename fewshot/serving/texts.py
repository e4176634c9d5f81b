"""The encoder of texts: a sentence model and, where the default one does not know the language, character n-grams."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from sklearn.feature_extraction.text import HashingVectorizer
from torch import Tensor, nn

from datamodules import InputError
from datamodules.storage.hub import DEFAULT_TEXT_BACKBONE, MULTILINGUAL_BACKBONE
from datamodules.storage.notices import Notices
from datamodules.storage.sentences import SentenceModel, TextFormat, checked_text
from fewshot.serving.choosing import choose, trial_rows
from fewshot.serving.encoders import Encoder

_BUCKETS, _NGRAM_DIMENSIONS, _TEXTS_COUNTED = 2**20, 4096, 5000


class CharacterNgrams:
    """TF-IDF of the runs of one to five characters, folded into a unit vector with random signs.

    Args:
        frequencies: Two rows: hash buckets, and how many of the support texts have each. The last is of them all.
    """

    def __init__(self, frequencies: Tensor) -> None:
        self.frequencies, counts = frequencies, np.zeros(_BUCKETS + 1)
        counts[frequencies[0].numpy()] = frequencies[1].numpy()
        self._weights = np.log((1 + counts[-1]) / (1 + counts[:-1])) + 1
        self._weights[_BUCKETS // 2 :] *= -1

    @classmethod
    def fitted(cls, texts: Sequence[str]) -> "CharacterNgrams":
        texts = texts[:: 1 + len(texts) // _TEXTS_COUNTED]
        buckets, counts = np.unique(_counted(texts).col, return_counts=True)
        return cls(torch.from_numpy(np.stack([np.append(buckets, _BUCKETS), np.append(counts, len(texts))])).int())

    def __call__(self, texts: Sequence[str]) -> Tensor:
        counts = _counted(texts)
        values = ((1 + np.log(counts.data)) * self._weights[counts.col]).astype(np.float32)
        folded = coo_array((values, (counts.row, counts.col % _NGRAM_DIMENSIONS)), (len(texts), _NGRAM_DIMENSIONS))
        return F.normalize(torch.from_numpy(folded.toarray()))


def _counted(texts: Sequence[str]) -> Any:
    options = {"analyzer": "char_wb", "ngram_range": (1, 5), "alternate_sign": False, "norm": None}
    return HashingVectorizer(n_features=_BUCKETS, **options).transform(texts).tocoo()


class TextEncoder(Encoder):
    """A sentence model's vector, the n-grams' vector, or both side by side.

    Args:
        format: The record of a `TextFormat`.
        with_model: Whether the sentence model is used.
        frequencies: Those of `CharacterNgrams`, if they are used.
        may_choose: Whether the support set may show that another encoding than the default backbone is better.
    """

    kind = "text"

    def __init__(
        self,
        format: dict[str, Any],
        with_model: bool = True,
        frequencies: Tensor | None = None,
        may_choose: bool = False,
    ) -> None:
        self.format, self.may_choose = TextFormat.from_record(format), may_choose
        self.ngrams = None if frequencies is None else CharacterNgrams(frequencies)
        self._use(SentenceModel(self.format) if with_model else None)
        self._remarks: list[str] = []
        #: The model's vectors of the texts that were chosen by, until they are asked for.
        self._embedded: dict[str, Tensor] = {}

    def _use(self, model: SentenceModel | None) -> None:
        self.model, self.network = model, model.network if model else nn.Identity()
        self.format = model.format if model else self.format
        self.use_cache(self.cached)

    def use_cache(self, cached: bool) -> None:
        self.cached = cached
        if self.model:
            self.model.cached = cached

    def record(self) -> dict[str, Any]:
        return {"format": self.format.record(), "with_model": self.model is not None}

    @property
    def title(self) -> str:
        return " with ".join([self.format.backbone] * bool(self.model) + ["character n-grams"] * bool(self.ngrams))

    def tensors(self) -> dict[str, Tensor]:
        return {"frequencies": self.ngrams.frequencies} if self.ngrams else {}

    def remarks(self) -> list[str]:
        return self._remarks

    def measure(self, support: Sequence[Any], y: Tensor | None) -> None:
        assert self.model
        readable = {}
        for row, item in enumerate(support):
            try:
                readable[row] = self.read(item)
            except InputError:
                continue  # Reading it again will report that.
        texts, y = list(readable.values()), None if y is None else y[list(readable)]
        # With no classes, a notice is what both halves of the texts have.
        notices = Notices.find(texts, [i % 2 for i in range(len(texts))] if y is None else y.tolist())
        self.format = self.model.format = replace(self.format, notices=notices)
        if shared := notices.start or notices.end or max(notices.sentences, key=len, default=""):
            self._remarks.append(f"Passing over what texts of every class have, such as {shared[:60]!r}.")
        if self.may_choose and (coverage := self.model.coverage(texts)).is_poor:
            self._remarks.append(f"The default backbone is for English, and {coverage}. {self._choose(texts, y)}")

    def _choose(self, texts: list[str], y: Tensor | None) -> str:
        """Take the encoding that labels left-out examples best, and say which."""
        assert self.model
        try:
            multilingual = SentenceModel(
                TextFormat(MULTILINGUAL_BACKBONE, self.format.prompt, notices=self.format.notices)
            )
        except InputError as error:
            raise InputError(
                f"The default backbone does not know these texts' words, so another is needed. {error} To use the "
                f"default all the same, name it: --backbone {DEFAULT_TEXT_BACKBONE}."
            ) from error
        multilingual.network.to(self.device)
        multilingual.cached = self.cached
        plain = list(map(self.format.notices.removed, texts))
        ngrams = CharacterNgrams.fitted(plain)
        candidates = {
            f"{MULTILINGUAL_BACKBONE} with character n-grams": (multilingual, ngrams),
            MULTILINGUAL_BACKBONE: (multilingual, None),
            "character n-grams": (None, ngrams),
            "the default with character n-grams": (self.model, ngrams),
            "the default": (self.model, None),
        }
        name, accuracies = next(iter(candidates)), dict[str, float]()
        if y is not None and len(rows := trial_rows(y)):
            sample = [texts[row] for row in rows]
            parts: dict[Any, Tensor] = {x: x.embed(sample, warn=False).cpu() for x in (multilingual, self.model)}
            parts[ngrams] = ngrams([plain[row] for row in rows])
            joined = {key: _joined([parts[part] for part in pair if part]) for key, pair in candidates.items()}
            name, accuracies = choose(joined, y[rows])
            if model := candidates[name][0]:
                self._embedded = dict(zip(sample, parts[model].to(self.device), strict=True))
        model, self.ngrams = candidates[name]
        self._use(model)
        if not accuracies:
            return f"Using {name}."
        chosen, default = accuracies[name], accuracies["the default"]
        return f"Using {name}: held-out accuracy {chosen:.1%}, against the default's {default:.1%}."

    def read(self, item: Any) -> str:
        return checked_text(item)

    def identity(self, item: str) -> str:
        return " ".join(item.split())

    def features(self, items: Sequence[str]) -> Tensor:
        parts = []
        if self.model:
            vectors = {text: self._embedded.pop(text) for text in items if text in self._embedded}
            if new := [text for text in dict.fromkeys(items) if text not in vectors]:
                vectors |= zip(new, self.model.embed(new, warn=not self.ngrams), strict=True)
            parts.append(torch.stack([vectors[text] for text in items]))
        if self.ngrams:
            parts.append(self.ngrams(list(map(self.format.notices.removed, items))).to(self.device))
        return _joined(parts)

    def of_names(self, names: Sequence[str]) -> Tensor | None:
        return self.embed(list(map(self.read, names)))

    def exported(self) -> tuple[dict[str, Any], Callable[..., Tensor]]:
        """It takes token ids and their mask. The record has the tokeniser, as the `tokenizers` library stores it."""
        tokeniser = self.model and getattr(self.model.network.tokenizer, "backend_tokenizer", None)
        if self.ngrams or not (model := self.model) or not tokeniser:
            raise InputError(
                "Character n-grams, and tokenisers written in Python, cannot be exported. Name a --backbone, such as "
                f"{MULTILINGUAL_BACKBONE}."
            )
        tokeniser = type(tokeniser).from_str(tokeniser.to_str())
        tokeniser.enable_truncation(model.network.max_seq_length)
        tokeniser.enable_padding(
            pad_id=model.network.tokenizer.pad_token_id, pad_token=model.network.tokenizer.pad_token
        )
        like = model.network.preprocess(["a"], prompt=self.format.prompt)
        others = {key: value for key, value in like.items() if not (isinstance(value, Tensor) and value.ndim == 2)}

        def embed(input_ids: Tensor, attention_mask: Tensor) -> Tensor:
            tokens = others | {"input_ids": input_ids, "attention_mask": attention_mask}
            return F.normalize(model.network(tokens)["sentence_embedding"][:, : self.format.dimensions])

        return self.format.record() | {"tokenizer": tokeniser.to_str()}, embed


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 1) / len(parts) ** 0.5
