"""Exit 0 if two runs ended on the same step and weights: bit for bit, or within --tolerance."""

import argparse
from pathlib import Path

import torch


def largest_difference(a: Path, b: Path) -> float:
    first, second = (torch.load(run / "checkpoints" / "last.ckpt", weights_only=True) for run in (a, b))
    if first["global_step"] != second["global_step"]:
        raise SystemExit(f"The runs ended at steps {first['global_step']} and {second['global_step']}.")
    gaps = [(x - second["state_dict"][name]).abs().max() for name, x in first["state_dict"].items()]
    return torch.stack(gaps).max().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs=2, type=Path)
    parser.add_argument("--tolerance", type=float, default=0.0)
    options = parser.parse_args()
    difference = largest_difference(*options.runs)
    print(f"Largest difference between the weights: {difference:g}")
    raise SystemExit(not difference <= options.tolerance)
