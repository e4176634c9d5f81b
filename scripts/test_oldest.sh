#!/usr/bin/env bash
# Run the tests with every dependency and extra at its lower bound, in .venv-oldest. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
venv="${VENV:-.venv-oldest}"
[[ -x "$venv/bin/python" ]] || "${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" - > "$venv/oldest.txt" <<'END'
import re, tomllib

project = tomllib.load(open("pyproject.toml", "rb"))["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + extras["onnx"] + extras["gymnasium"] + extras["text"]:
    print("{}=={}".format(*re.match(r"([\w-]+).*?>=([\w.]+)", requirement).groups()))
print("protobuf<6")  # The oldest onnxscript predates the stricter releases, and does not say so.
END
"$venv/bin/python" -m pip install --quiet --constraint "$venv/oldest.txt" --editable '.[onnx,test]'
"$venv/bin/python" -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
