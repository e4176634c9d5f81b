"""The GPU check runs to its end on a CPU too, and then says that it has proved nothing."""

import os
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY


def test_it_writes_its_table(tmp_path):
    pytest.importorskip("learn2learn", reason="scripts/test.sh installs learn2learn")
    line = [REPOSITORY / "scripts" / "check_gpu.sh", "omniglot-reptile", "--rounds", "2"]
    variables = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(line, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
    device, _, *rows = (tmp_path / "gpu.md").read_text().splitlines()
    assert [row.split(" | ")[1] for row in rows] == ["fewshot", "plain loop"], done.stderr
    assert device.startswith("No GPU") and done.returncode == 1
