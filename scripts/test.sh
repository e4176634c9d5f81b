#!/usr/bin/env bash
# Install into .venv, then lint, type-check, build the manual and test. Arguments go to pytest.
# Tests on real data run if FEWSHOT_TEST_DATA names a folder with omniglot/, mini-imagenet/ and gnad/.
# Tests on runs of earlier releases run if FEWSHOT_TEST_RUNS names a folder with format-1/ and format-2/.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -x .venv/bin/python ]] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet --editable '.[dev]'
scripts/install_learn2learn.sh .venv/bin/python
.venv/bin/python -m pip install --quiet --no-deps easyfsl==1.5.0
# The report page is tested in a browser. Those tests are skipped if none can be had.
if ! command -v chromium > /dev/null; then
    if [[ $EUID == 0 ]] && command -v apt-get > /dev/null; then
        apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium > /dev/null
    else
        .venv/bin/playwright install --only-shell chromium
    fi || echo "No browser could be installed."
fi
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
.venv/bin/lint-imports --no-cache
NO_MKDOCS_2_WARNING=1 .venv/bin/mkdocs build
.venv/bin/python -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
