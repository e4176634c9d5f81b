"""Published models: the default ones for texts, and what to say when one cannot be had."""

from collections.abc import Iterator
from contextlib import contextmanager

from datamodules.errors import InputError

DEFAULT_TEXT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_BACKBONE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client has exceptions of its own.
        raise InputError(
            f"Cannot load {name} ({type(error).__name__}: {error}). Check the name and the connection to "
            "huggingface.co, or copy its cache (HF_HOME) from a machine that has the model."
        ) from error
