#!/usr/bin/env bash
# Install learn2learn 0.2.0 for the given Python (default: the one on PATH). Needs a C compiler.
# As published, its generated C does not build on Python 3.11 or newer, and it would downgrade NumPy.
set -euo pipefail
python="$("${1:-python3}" -c 'import sys; print(sys.executable)')"
"$python" -m pip install --quiet cython setuptools wheel scipy requests tqdm gym
"$python" -m pip show --quiet learn2learn 2>/dev/null && exit
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
"$python" -m pip download --quiet --no-deps --no-build-isolation --no-binary learn2learn learn2learn==0.2.0
tar -xzf learn2learn-0.2.0.tar.gz
cd learn2learn-0.2.0
"$python" -m cython -3 learn2learn/data/*.pyx
"$python" -m pip install --quiet --no-deps --no-build-isolation .
