"""Meta-train a learner. The same command again resumes it. Repeat an option to sweep it."""

import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import rank_zero_only

from datamodules import InputError
from datamodules.storage.digests import digest_of
from fewshot import presets
from fewshot.cli import usage
from fewshot.cli.arguments import TRUST_HELP, Parser, mistyped, option_names
from fewshot.cli.parsing import Command
from fewshot.cli.progress import Announcer
from fewshot.cli.repeats import combinations, keep_last, without
from fewshot.cli.sweeping import fit_sweep, jobs_of, trust_options
from fewshot.cli.untyped import config_of
from fewshot.recipes.building import flatten
from fewshot.records.checkpoint import CheckpointRecord, read_checkpoint
from fewshot.reports.dashboard import Dashboard
from fewshot.runs.fitting import MakeTrainer, Run
from fewshot.runs.folder import MAY_CHANGE, Config, OtherRunError, RunFolder
from fewshot.runs.pretraining import Pretraining
from fewshot.runs.resolving import Request, resolve_run
from fewshot.runs.signals import UNFINISHED, Interrupted
from fewshot.runs.sizing import Machine, processes_of
from fewshot.runs.sweep import Sweep


class FitCommand(Command):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--preset", type=str | None, help="Settings to start from; see `fewshot presets`.")
        add("--run_dir", type=str | None, help="The run's folder. By default, runs/<preset>.")
        add("--init_from", type=str | None, help="A run, checkpoint or state dict for the network to start from.")
        add("--pretrain", type=str | None, help="A preset to fit first, or to reuse, for the network to start from.")
        add("--pretrain_steps", type=int | None, help="Its length. By default its own, shortened as this run is.")
        add("--pretrain_options", type=list[str] | None, help="Options of this run that it takes too, by name.")
        add("--checkpoint_seconds", type=float, default=60.0, help="The longest time between checkpoints.")
        add("--trust", type=str | None, metavar="MODULE", help=TRUST_HELP)
        add("--optimizer", type=str | dict[str, Any] | None, help="The same as --model.optimizer.")
        add("--lr_scheduler", type=str | dict[str, Any] | None, help="The same as --model.schedule.")


def main(command: str, options: Sequence[str]) -> int:
    if not options:
        raise InputError("Name a --preset, which `fewshot presets` lists, or a --config file.")
    if {"-h", "--help"} & set(options):
        print(usage.usage(command, __doc__, usage.FIT, _base(command, options)))
        return 0
    early = Parser(command, add_help=False)
    early.add_argument("--run_dir")
    early.add_argument("--preset", action="append", default=[])
    early.add_argument("--jobs", type=int)
    options = keep_last(options, "data.test_episodes")  # A sweep of it would train the same run twice.
    known, found = early.parse_known_args(options)[0], combinations(options, _can_sweep)
    sweep = Sweep(known.run_dir or Path("runs", known.preset[0] if len(set(known.preset)) == 1 else "sweep"))
    is_sweep = len(found) > 1 or (bool(known.run_dir or known.preset) and sweep.exists())
    jobs = jobs_of(known.jobs, is_sweep)
    if not is_sweep or any(option.endswith(("help", "help_all")) or "--print_config" in option for option in options):
        return _fit_one(without(found[0].options, "--jobs"))
    lines = {one.name: without(without(one.options, "--run_dir"), "--jobs") for one in found}
    if len(lines) < len(found):
        raise InputError("Two runs of this sweep would have one name. Sweep fewer options at a time.")
    if not _names_settings(options):
        if len(found) > 1:
            raise InputError("A sweep needs a --preset or a --config. To add runs to one, give its whole command.")
        lines = {run.name: lines[""] for run in sweep.runs}
    elif len(found) == 1:
        lines = {f"run-{digest_of(ascii(lines['']).encode())[:6]}": lines[""]}
    return fit_sweep(sweep, lines, jobs, _settled)


def _can_sweep(name: str) -> bool:
    return name in ("preset", "data.root") or not (name in MAY_CHANGE or name == "jobs")


def _names_settings(options: Sequence[str]) -> bool:
    given = {option.partition("=")[0] for option in options}
    return bool({"--preset", "--config", "-c"} & given) or {"--model", "--data"} <= given


def _settled(options: list[str]) -> Config | None:
    """The settings of a sweep's run, unless its folder holds one already."""
    _, folder, request = _parsed(options)
    if processes_of(request.settings["trainer"], Machine.here()) > 1:
        raise InputError("A sweep gives each run one device, and uses them all. Leave out --trainer.devices.")
    try:
        run = Run(folder, request, lambda _: None)
    except OtherRunError:
        if "--overwrite" not in options:
            raise
        return None
    return None if run.stored else run.settings


def _parsed(options: Sequence[str]) -> tuple[Command, RunFolder, Request]:
    options = [option for option in options if option != "--overwrite"]
    cli = FitCommand("fit", __doc__, _base("fit", options), options)
    folder = RunFolder(cli.settings["run_dir"] or Path("runs", cli.settings["preset"] or "run"))
    return cli, folder, Request(_run_settings(cli), cli.typed, cli.on_line)


def _run_settings(cli: Command) -> Config:
    return {key: value for key, value in cli.settings.items() if key not in ("trust", "run_dir")}


def _fit_one(options: Sequence[str]) -> int:
    cli, folder, request = _parsed(options)
    run = _run_in(folder, request, "--overwrite" in options)
    if run.already_finished():
        print(f"{folder.path} has already finished. A higher --trainer.max_steps extends it.")
        return 0
    try:
        run.train(partial(_trainer, cli), Pretraining(run, _completed) if run.needs_stage else None)
    except Interrupted as stop:
        assert run.trainer
        if run.trainer.is_global_zero:
            print(stop, file=sys.stderr)
        # Lightning's launcher kills a node's first process if one of its children fails.
        return UNFINISHED if run.trainer.local_rank == 0 else 0
    if run.trainer and run.trainer.is_global_zero:
        print(_farewell(run))
    return 0


def _run_in(folder: RunFolder, request: Request, overwrite: bool) -> Run:
    """The run. With `overwrite`, one of other settings is set aside, once these are known to be sound."""
    try:
        return Run(folder, request, _say)
    except OtherRunError:
        if not overwrite:
            raise
    resolve_run(request, Machine.here())
    folder.clear()
    return Run(folder, request, _say)


def _trainer(cli: Command, settings: Config, callbacks: list[Callback], overrides: dict[str, Any]) -> Trainer:
    shown = {key: settings[key] for key in ("preset", "seed_everything", "model", "data")}
    dashboard = Dashboard(shown | {"max_steps": settings["trainer"]["max_steps"]})
    return cli.build_trainer([Announcer(), dashboard, *callbacks], **overrides)


def _completed(settings: Config) -> tuple[Config, MakeTrainer]:
    cli = FitCommand("fit", __doc__, settings, [])
    return _run_settings(cli), partial(_trainer, cli)


def _farewell(run: Run) -> str:
    stored = read_checkpoint(run.folder.last)
    record = CheckpointRecord.of(stored)
    assert record.run
    seconds, before = record.run.seconds, (record.history.pretraining or {}).get("seconds")
    spent = f"{seconds / 60:.1f} min" + (f", or {(seconds + before) / 60:.1f} with its pre-training" if before else "")
    where = shlex.quote(str(run.folder.path))
    finished = f"Finished at step {stored['global_step']}, in {spent}."
    if Sweep(run.folder.path.parent).exists():
        return finished
    return (
        f"{finished} Next:\n"
        f"  fewshot test --run_dir {where}{trust_options([run.settings])}\n"
        f"  tensorboard --logdir {where}"
    )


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
    if options and options[0] in presets.names():
        raise InputError(f"A preset goes after its option. Did you mean --preset {options[0]}?")
    if known.run_dir and not (_names_settings(options) or {"-h", "--help"} & set(options)):
        if not (folder := RunFolder(known.run_dir)).config_file.exists():
            guess = mistyped([name for name in option_names(options) if "." not in name], [*usage.FIT, "trust"])
            raise InputError(guess or f"There is no run to resume in {folder.path}. To start one, name a --preset.")
        return folder.trusted_config(known.trust)
    return {}


@rank_zero_only
def _say(remark: str) -> None:
    print(remark, flush=True)
