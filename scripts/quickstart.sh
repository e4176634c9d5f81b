#!/usr/bin/env bash
# Install into .venv, meta-train MAML on sine waves, test it and plot its fits. Needs no data.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -x .venv/bin/python ]] || "${PYTHON:-python3}" -m venv .venv
echo "Installing into .venv. The first time, PyTorch takes a few minutes."
.venv/bin/python -m pip install --quiet --editable .

run=runs/quickstart
.venv/bin/fewshot fit --preset sinusoid-maml --run_dir "$run" --trainer.max_steps 5000
.venv/bin/fewshot test --run_dir "$run"
echo
echo "Before and after adapting: $run/results/test-fits.png"
echo "Training curves:           .venv/bin/tensorboard --logdir runs"
