"""Finding a data set's files, and fetching the ones that are missing."""

import os
from pathlib import Path

import pooch
from filelock import FileLock

from datamodules.errors import InputError
from datamodules.storage.files import cache_folder


def data_folder(root: str | Path | None, *subfolders: str) -> Path:
    """The first of `subfolders` that `root` has, else `root`. With no root, the download folder."""
    if root is None:
        return cache_folder() / "downloads"
    folder = Path(root).expanduser()
    if not folder.is_dir():
        raise InputError(f"--data.root {folder} is not a folder. Correct it, or leave it out to download.")
    return next((folder / name for name in subfolders if (folder / name).is_dir()), folder)


def fetch(base_url: str, name: str, md5: str, *, allowed: bool, advice: str) -> Path:
    """Download a file into the cache, unless it is there. Nothing is kept unless the checksum matches.

    `FEWSHOT_MIRROR` replaces `base_url`. `advice` tells the user how to supply the data by hand.
    """
    if not allowed:
        raise InputError(f"{name} is missing and downloading is off. {advice}")
    url = f"{(os.environ.get('FEWSHOT_MIRROR') or base_url).rstrip('/')}/{name}"
    folder = cache_folder() / "downloads"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{name}.lock"):
            return Path(pooch.retrieve(url, f"md5:{md5}", fname=name, path=folder, progressbar=True))
    except ValueError as error:
        raise InputError(f"{url} sent something other than {name}: its checksum is wrong. {advice}") from error
    except OSError as error:
        raise InputError(f"Could not download {url} ({type(error).__name__}). {advice}") from error
