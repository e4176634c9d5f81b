"""Named settings, composed from the YAML files beside this one.

An entry is merged over the entries that it lists under `extends`. Those named `<data>-<method>` extend
`data/<data>` and `method/<method>` without saying so. Beside a `class_path`, other keys are its arguments.
A `data/` entry with `recipes` has a preset for every `recipe/<method>`, and takes the listed parts of it.
`pretrain` names the preset whose network it starts from, and `bfloat16` says that it loses nothing in that precision.
"""

import difflib
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from datamodules.errors import InputError

Entry = dict[str, Any]

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_FILES = ("parts", "sinusoid", "gp", "pixels", "subspace", "omniglot", "recipes", "own-data", "reinforcement", "paper")
_REWARDED = ("navigation", "bandit", "mdp", "cartpole")
_PARTS = ("data/", "method/", "part/", "recipe/")


@cache
def _entries() -> dict[str, Entry]:
    documents = (yaml.load(Path(__file__).with_name(f"{file}.yaml").read_bytes(), _LOADER) for file in _FILES)
    entries = {name: entry or {} for document in documents for name, entry in document.items()}
    methods = [name.removeprefix("recipe/") for name in entries if name.startswith("recipe/")]
    sources = [
        name.removeprefix("data/") for name in entries if name.startswith("data/") and "recipes" in entries[name]
    ]
    return entries | {name: entries.get(name, {}) for data in sources for name in (f"{data}-{m}" for m in methods)}


def names() -> list[str]:
    """Every preset."""
    return [name for name in _entries() if not name.startswith(_PARTS)]


def settings(name: str) -> Entry:
    """A preset as LightningCLI configuration."""
    entry = _composed(_known(name))
    return {key: _spelled_out(entry[key]) for key in ("pretrain", "model", "data", "trainer") if key in entry}


def about(name: str) -> str:
    """A line on what the preset runs."""
    return _composed(_known(name))["about"]


def takes_bfloat16(name: str | None) -> bool:
    return name in names() and _composed(str(name)).get("bfloat16", False)


def deviations(name: str) -> list[str]:
    """How a `paper/` preset differs from its authors' code."""
    return _composed(_known(name)).get("deviations", [])


def _known(name: str) -> str:
    if name in names():
        return name
    data, _, method = name.rpartition("-")
    if f"data/{data}" in _entries() and (entry := _entries().get(f"method/{method}")):
        others = ", ".join(other.rpartition("-")[2] for other in names() if other.startswith(f"{data}-"))
        if data == "sinusoid" and entry.get("classifies"):
            raise InputError(f"{method} only classifies, and cannot do regression. These can: {others}.")
        if method == "rl2" or data in _REWARDED:
            raise InputError(f"There is no preset {name!r}. These are {data}'s: {others}.")
        raise InputError(
            f"There is no preset {name!r}. Take the nearest of {data}'s ({others}), and add "
            f"--model {entry['model']['class_path']}."
        )
    nearest = difflib.get_close_matches(name.lower(), names(), n=1, cutoff=0)[0]
    raise InputError(f"There is no preset {name!r}. Did you mean {nearest}? `fewshot presets` lists them all.")


def _composed(name: str) -> Entry:
    entry = _entries()[name]
    data, _, method = name.rpartition("-")
    bases = [] if "/" in name else [_composed(f"data/{data}"), _composed(f"method/{method}")]
    if bases and "recipes" in bases[0]:
        recipe = _composed(f"recipe/{method}")
        bases.append({part: recipe[part] for part in bases[0]["recipes"] if part in recipe})
    result: Entry = {}
    for layer in [*bases, *map(_composed, entry.get("extends", [])), entry]:
        listed = [*result.get("deviations", []), *layer.get("deviations", [])]
        result = _merged(result, layer) | {"deviations": listed}
    return result


def _merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    if "class_path" in base and over.get("class_path", base["class_path"]) != base["class_path"]:
        return over
    return base | {key: _merged(base.get(key), value) for key, value in over.items()}


def _spelled_out(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    rest = {key: _spelled_out(item) for key, item in value.items() if key != "class_path"}
    return {"class_path": value["class_path"], "init_args": rest} if "class_path" in value else rest
