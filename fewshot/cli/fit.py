"""Meta-train a learner. The same command again resumes it. Repeat an option to sweep it."""

import copy
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from lightning import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_only

from datamodules import InputError
from datamodules.storage.digests import digest_of
from fewshot import presets
from fewshot.cli import usage
from fewshot.cli.arguments import TRUST_HELP, Parser, mistyped, option_names
from fewshot.cli.parsing import Command
from fewshot.cli.progress import Announcer
from fewshot.cli.repeats import combinations, without
from fewshot.cli.sweeping import fit_sweep, jobs_of, trust_options
from fewshot.cli.untyped import config_of
from fewshot.recipes.building import flatten
from fewshot.records.checkpoint import read_checkpoint
from fewshot.reports.dashboard import Dashboard
from fewshot.runs.fitting import Run
from fewshot.runs.folder import MAY_CHANGE, Config, OtherRunError, RunFolder
from fewshot.runs.signals import UNFINISHED, Interrupted
from fewshot.runs.sizing import processes_of
from fewshot.runs.stage import stage_folder, stage_settings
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
    overwrite, (cli, folder, settings) = "--overwrite" in options, _parsed(options)
    if processes_of(settings["trainer"]) > 1:
        raise InputError("A sweep gives each run one device, and uses them all. Leave out --trainer.devices.")
    try:
        run = Run(folder, settings, cli.typed, lambda _: None, cli.on_line)
    except OtherRunError:
        if not overwrite:
            raise
        return None
    return None if run.stored else settings


def _parsed(options: Sequence[str]) -> tuple[Command, RunFolder, Config]:
    options = [option for option in options if option != "--overwrite"]
    cli = FitCommand("fit", __doc__, _base("fit", options), options)
    settings = cli.settings
    del settings["trust"]
    return cli, RunFolder(settings.pop("run_dir") or Path("runs", settings["preset"] or "run")), settings


def _fit_one(options: Sequence[str]) -> int:
    cli, folder, settings = _parsed(options)
    run = _run_in(folder, settings, cli, "--overwrite" in options)
    if run.already_finished():
        print(f"{folder.path} has already finished. A higher --trainer.max_steps extends it.")
        return 0
    try:
        _train(run, cli)
    except Interrupted as stop:
        assert run.trainer
        if run.trainer.is_global_zero:
            print(stop, file=sys.stderr)
        # Lightning's launcher kills a node's first process if one of its children fails.
        return UNFINISHED if run.trainer.local_rank == 0 else 0
    if run.trainer and run.trainer.is_global_zero:
        print(_farewell(run))
    return 0


def _run_in(folder: RunFolder, settings: Config, cli: Command, overwrite: bool) -> Run:
    """With `overwrite`, a run of other settings is set aside, once this one is known to be able to start."""
    try:
        return Run(folder, copy.deepcopy(settings), cli.typed, _say, cli.on_line)
    except OtherRunError:
        if not overwrite:
            raise
    with TemporaryDirectory() as unused:
        Run(RunFolder(unused), copy.deepcopy(settings), cli.typed, lambda _: None, cli.on_line)
    folder.clear()
    return Run(folder, settings, cli.typed, _say, cli.on_line)


def _train(run: Run, cli: Command, *plugins: Any) -> None:
    def make_trainer(callbacks: list[Callback], **overrides: Any) -> Trainer:
        shown = {key: run.settings[key] for key in ("preset", "seed_everything", "model", "data")}
        dashboard = Dashboard(shown | {"max_steps": run.settings["trainer"]["max_steps"]})
        overrides["plugins"] += plugins
        return cli.build_trainer([Announcer(), dashboard, *callbacks], **overrides)

    run.train(make_trainer, _Stage)


class _Stage:
    """Whichever process or job comes first fits the stage, alone. The others wait, and then find it finished."""

    def __init__(self, run: Run) -> None:
        self.cli, self.typed = (
            FitCommand("fit", __doc__, stage_settings(run.settings), []),
            [*run.settings["pretrain_options"], "trainer.precision"],
        )
        self.settings = {key: value for key, value in self.cli.settings.items() if key not in ("trust", "run_dir")}
        # A stage is known by its settled settings, which do not depend on its folder.
        with TemporaryDirectory() as unused:
            data = Run(RunFolder(unused), self.settings, self.typed, _say).data
        self.folder = stage_folder(run.folder.path.absolute().parent, self.settings, data)

    def finish(self) -> Path:
        path, settings = self.folder.path, self.settings
        with self.folder.in_turn(lambda: _say(f"Waiting for another process to finish {path}.")):
            stage = Run(self.folder, settings, self.typed, _say)
            if stage.already_finished():
                _say(f"Starting from the finished stage in {path}.")
                return path
            with mock.patch.object(rank_zero_only, "rank", 0):
                _say(f"Pre-training first: {settings['trainer']['max_steps']:,} steps, in {path}.")
                try:
                    _train(stage, self.cli, LightningEnvironment())
                except Interrupted as stop:
                    raise Interrupted(f"Pre-training is unfinished. {stop}") from None
        return path


def _farewell(run: Run) -> str:
    stored = read_checkpoint(run.folder.last)
    seconds, before = stored["fewshot"]["run"]["seconds"], (stored["fewshot"]["pretraining"] or {}).get("seconds")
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
