"""Reading pickled arrays without running what the pickle asks for."""

import pickle
from pathlib import Path
from typing import Any

from datamodules.errors import InputError

_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")
        return super().find_class(module, name)


def load_arrays(path: Path) -> Any:
    """Unpickle plain containers and NumPy arrays, from Python 2 or 3, and nothing else."""
    try:
        with path.open("rb") as file:
            return _ArrayUnpickler(file, encoding="latin1").load()
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise InputError(f"{path} is not a readable pickle of arrays: {error}. Replace the file.") from error
