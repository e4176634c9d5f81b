"""Process-wide settings, which belong to a command and never to an import."""

import ctypes
import logging
import os
import platform
import warnings

from datamodules.storage.files import cache_folder

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Have the allocator keep freed memory, which speeds up steps on large images.

    glibc otherwise returns each large block to the system, and every step must ask for its activations anew.

    Examples:
        >>> fewshot.keep_freed_memory()  # doctest: +SKIP
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def quieten_lightning() -> None:
    """Its start-up notices, and advice that does not apply to episodes, would bury real messages."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    for message in (
        ".*LeafSpec",
        "You're resuming from a checkpoint",
        "The number of training batches",
        "The `srun` command",
        "There is a performance drop",
    ):
        warnings.filterwarnings("ignore", message)
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="lightning|jsonargparse")
    warnings.filterwarnings("ignore", "(?s).*instantiate_classes")  # Older releases have no other name for it.


def configure_process() -> None:
    """Give this process the commands' settings: the allocator's, a cache for compiled code, and fewer notices.

    Examples:
        >>> fewshot.configure_process()  # doctest: +SKIP
    """
    keep_freed_memory()
    quieten_lightning()
    warnings.formatwarning = lambda message, *_, **__: f"fewshot: warning: {message}\n"
    # Inductor's own default, which importing torch may have filled in, is a temporary folder.
    if "torchinductor_" in os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "inductor")
