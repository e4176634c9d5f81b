"""List the presets, or show one's settings and its deviations from its paper."""

from collections.abc import Sequence
from itertools import groupby

import yaml

from fewshot import presets
from fewshot.cli.arguments import Parser


def main(command: str, options: Sequence[str]) -> int:
    parser = Parser(command, __doc__)
    parser.add_argument("name", nargs="?", help="The preset to show.")
    if name := parser.parse_args(options).name:
        print(f"# {presets.about(name)}")
        for deviation in presets.deviations(name):
            print(f"# Deviation: {deviation}")
        print(yaml.safe_dump(presets.settings(name), sort_keys=False), end="")
        return 0
    width = max(map(len, presets.names()))
    for _, group in groupby(presets.names(), key=lambda name: name.split("-")[0]):
        print(*(f"{name:<{width}}  {presets.about(name)}" for name in group), "", sep="\n")
    return 0
