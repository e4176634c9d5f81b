"""Published models: what to say when one cannot be had, and sentence-transformers' own."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from datamodules.errors import InputError

DEFAULT_TEXT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client has exceptions of its own.
        raise InputError(
            f"Cannot load {name} ({type(error).__name__}: {error}). Check the name and the connection to "
            "huggingface.co, or copy its cache (HF_HOME) from a machine that has the model."
        ) from error


def sentence_model(name: str) -> Any:
    """A sentence-transformers model from the hub or a folder, on the CPU. No code of its own is run."""
    if not find_spec("sentence_transformers"):
        raise InputError("Text needs the `text` extra. In a clone of fewshot: pip install '.[text]'")
    from sentence_transformers import SentenceTransformer
    from transformers.utils import logging

    logging.disable_progress_bar()
    with loading(name):
        return SentenceTransformer(name, device="cpu", trust_remote_code=False).float().eval()
