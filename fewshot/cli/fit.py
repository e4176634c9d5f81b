"""Meta-train a learner. Running the same command again resumes it."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import rank_zero_only

from datamodules import InputError
from fewshot import presets
from fewshot.cli import usage
from fewshot.cli.arguments import TRUST_HELP, Parser, mistyped, option_names
from fewshot.cli.parsing import Command
from fewshot.cli.progress import Announcer
from fewshot.cli.untyped import config_of
from fewshot.recipes.building import flatten
from fewshot.reports.dashboard import Dashboard
from fewshot.runs.fitting import Run
from fewshot.runs.folder import Config, RunFolder
from fewshot.runs.signals import UNFINISHED, Interrupted


class FitCommand(Command):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--preset", type=str | None, help="Settings to start from; see `fewshot presets`.")
        add("--run_dir", type=str | None, help="The run's folder. By default, runs/<preset>.")
        add("--init_from", type=str | None, help="A run, checkpoint or state dict for the network to start from.")
        add("--checkpoint_seconds", type=float, default=60.0, help="The longest time between checkpoints.")
        add("--trust", type=str | None, metavar="MODULE", help=TRUST_HELP)
        add("--optimizer", type=str | dict[str, Any] | None, help="The same as --model.optimizer.")
        add("--lr_scheduler", type=str | dict[str, Any] | None, help="The same as --model.schedule.")


def main(command: str, options: Sequence[str]) -> int:
    if not options:
        raise InputError("Name a --preset, which `fewshot presets` lists, or a --config file.")
    base = _base(command, options)
    if {"-h", "--help"} & set(options):
        print(usage.usage(command, __doc__, usage.FIT, base))
        return 0
    cli = FitCommand(command, __doc__, base, options)
    settings = cli.settings
    del settings["trust"]
    folder = RunFolder(settings.pop("run_dir") or Path("runs", settings["preset"] or "run"))
    run = Run(folder, settings, cli.typed, _say)
    if run.already_finished():
        print(f"{folder.path} has already finished. A higher --trainer.max_steps extends it.")
        return 0

    def make_trainer(callbacks: list[Callback], **overrides: Any) -> Trainer:
        shown = {key: settings[key] for key in ("preset", "seed_everything", "model", "data")}
        dashboard = Dashboard(shown | {"max_steps": settings["trainer"]["max_steps"]})
        return cli.build_trainer([Announcer(), dashboard, *callbacks], **overrides)

    try:
        run.train(make_trainer)
    except Interrupted as stop:
        assert run.trainer
        if run.trainer.is_global_zero:
            print(stop, file=sys.stderr)
        # Lightning's launcher kills a node's first process if one of its children fails.
        return UNFINISHED if run.trainer.local_rank == 0 else 0
    if run.trainer and run.trainer.is_global_zero:
        print(f"Finished at step {run.trainer.global_step}. Next:")
        paths = (str(flatten(settings).get(key)) for key in ("model", "model.network", "data"))
        own = {
            path.rpartition(".")[0]
            for path in paths
            if "." in path and not path.startswith(("fewshot.", "datamodules.", "torch"))
        }
        print(
            f"  fewshot test --run_dir {shlex.quote(str(folder.path))}",
            *(f"--trust {module}" for module in sorted(own)),
        )
        print(f"  tensorboard --logdir {shlex.quote(str(folder.path))}")
    return 0


def _base(command: str, options: Sequence[str]) -> Config:
    """A preset's settings or, where nothing else names any, those of the run in --run_dir."""
    early = Parser(command, add_help=False)
    for name in ("--preset", "--run_dir"):
        early.add_argument(name)
    early.add_argument("--config", "-c", action="append")
    early.add_argument("--trust", action="append", default=[])
    known = early.parse_known_args(options)[0]
    # A run's config.yaml is whole, and only notes its preset, which may have changed since.
    configs = [config for config in map(config_of, known.config or ()) if "model" not in flatten(config)]
    if len(named := {str(name) for name in (known.preset, *(c.get("preset") for c in configs)) if name}) > 1:
        raise InputError(f"Name one preset, and not {' and '.join(sorted(named))}.")
    if named:
        return presets.settings(named.pop())
    if options[0] in presets.names():
        raise InputError(f"A preset goes after its option. Did you mean --preset {options[0]}?")
    given = {option.partition("=")[0] for option in options}
    if known.run_dir and not (known.config or {"--model", "--data"} <= given or {"-h", "--help"} & given):
        if not (folder := RunFolder(known.run_dir)).config_file.exists():
            guess = mistyped([name for name in option_names(options) if "." not in name], [*usage.FIT, "trust"])
            raise InputError(guess or f"There is no run to resume in {folder.path}. To start one, name a --preset.")
        return folder.trusted_config(known.trust)
    return {}


@rank_zero_only
def _say(remark: str) -> None:
    print(remark, flush=True)
