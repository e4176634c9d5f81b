#!/usr/bin/env bash
# Prove a GPU machine, with no network: gradients against the CPU, resuming, NCCL if there are two devices, and speed.
# It needs what scripts/test.sh installs. Arguments go to the benchmark, whose table is saved as gpu.md.
set -euo pipefail
table="$PWD/gpu.md"
cd "$(dirname "$0")/.."
python="${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
export FEWSHOT_CACHE="$work/cache"

# A step's time does not depend on what its images show.
device="$("$python" - "$work" <<'PYTHON'
import sys
from pathlib import Path

import torch

from tests.helpers import make_mini_imagenet, make_omniglot

make_omniglot(Path(sys.argv[1]), training=16)
make_mini_imagenet(Path(sys.argv[1], "mini-imagenet"), classes=20, images=16)
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU", "under torch", torch.__version__)
PYTHON
)"
if [[ "$device" == "No GPU"* ]]; then
    echo "torch sees no GPU, so nothing is proved. Timing the CPU." >&2
else
    "$python" -m pytest --quiet --numprocesses auto --maxprocesses 12 -W ignore tests/fewshot/test_gpu.py
fi
{
    echo "$device"
    "$python" -m scripts.benchmarks --brief --rounds 3 --root "$work" "$@" | grep '^|'
} | tee "$table"
[[ "$device" != "No GPU"* ]]
