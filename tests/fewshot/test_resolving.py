"""A run's settings are a function of the request, the data and the machine."""

import copy

import pytest

from fewshot import presets
from fewshot.cli.fit import FitCommand
from fewshot.runs.resolving import Request, resolve_run
from fewshot.runs.sizing import Machine

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_machine_is_an_argument_and_nothing_is_changed(omniglot):
    options = f"--preset omniglot-protonet --data.root {omniglot} --data.train_ways 2 --trainer.devices auto".split()
    command = FitCommand("fit", "", presets.settings("omniglot-protonet"), options)
    request = Request(command.settings, command.typed)
    before = copy.deepcopy(request)

    def outcome(machine):
        config = resolve_run(request, machine)
        config.settings["trainer"].clear()
        return config.settings["trainer"]["precision"], config.data.tasks_per_step, len(config.remarks)

    assert outcome(Machine(gpus=0, cpu_bfloat16=False)) == (None, 1, 0)
    assert outcome(Machine(gpus=0, cpu_bfloat16=True)) == ("bf16-mixed", 1, 1)
    assert outcome(Machine(gpus=4, cpu_bfloat16=True)) == (None, 4, 1)
    assert request == before
