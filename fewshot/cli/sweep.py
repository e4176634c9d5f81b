"""An option that is given more than once stands for one evaluation under each of its values."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

from datamodules import InputError, Split
from fewshot.cli.arguments import option_names
from fewshot.runs.protocol import Protocol

MAX_EVALUATIONS = 200


def variants(options: Sequence[str]) -> list[list[str]]:
    """The options of each combination of the repeated `--model` and `--data` settings."""
    words = [part for word in options for part in (word.split("=", 1) if word.startswith("--") else [word])]
    places = defaultdict(list)
    for i, word in enumerate(words[:-1]):
        for name in option_names([word]):
            if name.split(".")[0] in ("model", "data") and not word.endswith("+"):
                places[name].append(i)
    values = [dict.fromkeys(words[i + 1] for i in each) for each in places.values()]
    if (count := math.prod(map(len, values))) > MAX_EVALUATIONS:
        raise InputError(f"A sweep is limited to {MAX_EVALUATIONS} evaluations, and this one has {count:,}.")
    dropped = {j for _, *later in places.values() for i in later for j in (i, i + 1)}
    choices = (dict(zip((each[0] + 1 for each in places.values()), one, strict=True)) for one in product(*values))
    return [[chosen.get(i, word) for i, word in enumerate(words) if i not in dropped] for chosen in choices]


def share_features(protocols: Sequence[Protocol], split: Split) -> None:
    """Have those that embed the same inputs by the same network do so once between them."""
    shared: dict[str, dict[str, Any]] = defaultdict(dict)
    for protocol in protocols:
        model = protocol.settings["model"]
        # A user's method may make its embedding depend on any of its options.
        embedding = model["init_args"]["network"] if model["class_path"].startswith("fewshot.") else model
        key = [embedding, protocol.data.tasks(split).fingerprint, protocol.settings["trainer"]["precision"]]
        protocol.learner.known_features = shared[json.dumps(key, sort_keys=True)]
