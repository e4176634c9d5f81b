"""Finding a data set's files, and fetching the ones that are missing."""

import hashlib
import os
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import requests
from filelock import FileLock
from tqdm import tqdm

from datamodules.errors import InputError
from datamodules.storage.files import cache_folder

_PAUSES = (1, 4, 15)
_TIMEOUT = 60


def data_folder(root: str | Path | None, *subfolders: str) -> Path:
    """The first of `subfolders` that `root` has, else `root`. With no root, the download folder."""
    if root is None:
        return cache_folder() / "downloads"
    folder = Path(root).expanduser()
    if not folder.is_dir():
        raise InputError(f"--data.root {folder} is not a folder. Correct it, or leave it out to download.")
    return next((folder / name for name in subfolders if (folder / name).is_dir()), folder)


def with_md5(expected: str) -> Callable[[Path], None]:
    def check(path: Path) -> None:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "md5").hexdigest() != expected:
                raise InputError("Its checksum is wrong.")

    return check


def fetch(base_url: str, name: str, check: Callable[[Path], None], *, allowed: bool, advice: str) -> Path:
    """Download a file into the cache, unless it is there. Nothing is kept if `check` raises `InputError`.

    `FEWSHOT_MIRROR` replaces `base_url`. `advice` tells the user how to supply the data by hand.
    """
    if not allowed:
        raise InputError(f"{name} is missing and downloading is off. {advice}")
    url = f"{(os.environ.get('FEWSHOT_MIRROR') or base_url).rstrip('/')}/{name}"
    path = cache_folder() / "downloads" / name
    partial = path.with_name(f"{name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"{name}.lock")):
            try:
                if not path.exists():
                    _download(url, partial)
                    check(partial)
                    partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except InputError as error:
        raise InputError(f"{url} sent something other than {name}. {error} {advice}") from error
    except OSError as error:
        response = getattr(error, "response", None)
        cause = type(error).__name__ if response is None else f"HTTP {response.status_code} {response.reason}"
        raise InputError(f"Could not download {url} ({cause}). {advice}") from error
    return path


def _download(url: str, path: Path) -> None:
    """Try again after whatever may pass: a lost connection, a busy server, or a transfer that breaks off."""
    # Zenodo refuses the user agents that libraries send by default.
    headers = {"User-Agent": f"fewshot/{version('fewshot')} (data set download)"}
    for pause in (*_PAUSES, None):
        try:
            with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT) as response, path.open("wb") as file:
                response.raise_for_status()
                size = int(response.headers.get("Content-Length", 0))
                with tqdm.wrapattr(file, "write", size, desc=path.stem, leave=False, delay=0.5) as counted:
                    for part in response.iter_content(2**20):
                        counted.write(part)
            return
        except requests.RequestException as error:
            status = 500 if error.response is None else error.response.status_code
            if pause is None or isinstance(error, ValueError) or (status < 500 and status not in (408, 429)):
                raise
            time.sleep(pause)
