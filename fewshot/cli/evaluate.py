"""Score a run's checkpoint. Options change the run's own settings, for this evaluation only.

Repeat one to sweep it: --data.shots 1 --data.shots 5.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import SIGTERMException

import fewshot
from datamodules import InputError, Split
from fewshot.cli import usage
from fewshot.cli.arguments import TRUST_HELP, Parser, mistyped, option_names
from fewshot.cli.parsing import Command, given_in
from fewshot.cli.repeats import combinations, without
from fewshot.cli.sweeping import evaluate_sweep, jobs_of
from fewshot.cli.untyped import import_path
from fewshot.reports import scoring
from fewshot.reports.figures import evaluation_figures, save_figure
from fewshot.reports.films import rollout_gif
from fewshot.reports.headline import headline
from fewshot.reports.results import Result
from fewshot.runs.options import check_trainer_options, refuse
from fewshot.runs.outputs import OVERWRITE_HELP, TERMINATED, Outputs
from fewshot.runs.protocol import Protocol, prepare, share_features
from fewshot.runs.stored import StoredRun
from fewshot.runs.sweep import Sweep

_PICTURE = r"-[a-z_]+\.(png|pdf|gif)"
_SPLITS: dict[str, Split] = {"validate": "val", "test": "test"}


class EvaluateCommand(Command):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--run_dir", type=str, help="The run's folder.")
        add("--checkpoint", type=Literal["best", "last"], default="best", help="Which weights to score.")
        add("--output", type=str | None, help="Write the result to this JSON file too.")
        add("--overwrite", action="store_true", help=OVERWRITE_HELP)
        add("--trust", type=str, metavar="MODULE", help=TRUST_HELP)


def main(command: str, options: Sequence[str]) -> int:
    early = Parser(command, add_help=False)
    early.add_argument("--run_dir")
    early.add_argument("--checkpoint", default="best", choices=["best", "last"])
    early.add_argument("--trust", action="append", default=[])
    early.add_argument("--output")
    early.add_argument("--jobs", type=int)
    known, split = early.parse_known_args(options)[0], _SPLITS[command]
    lines = [one.options for one in combinations(options, lambda name: name.split(".")[0] in ("model", "data"))]
    is_sweep = bool(known.run_dir) and Sweep(known.run_dir).exists()
    jobs = jobs_of(known.jobs, is_sweep)
    if is_sweep:
        if not {"-h", "--help"} & set(options):
            return evaluate_sweep(command, Sweep(known.run_dir), without(options, "--jobs"), jobs, known.output)
        known.run_dir = None
    run = StoredRun(known.run_dir, known.checkpoint, known.trust) if known.run_dir else None
    if {"-h", "--help"} & set(options):
        print(usage.usage(command, __doc__, usage.EVALUATE, run.settings if run else {}))
        return 0
    if run is None and not any(option.endswith(("help", "help_all")) for option in options):
        hint = mistyped([name for name in option_names(options) if "." not in name], usage.EVALUATE)
        raise InputError(hint or f"Name the run to score: fewshot {command} --run_dir RUN.")
    if run is None:
        EvaluateCommand(command, __doc__, {}, options)  # It prints the help, and exits.
    assert run
    evaluations = [_prepare(command, run, line, known.run_dir, len(lines) > 1) for line in lines]
    share_features([evaluation.protocol for evaluation in evaluations], split)
    diverged = 0
    while evaluations:
        try:
            diverged += _evaluate(evaluations.pop(0), split)
        except SIGTERMException:  # Left alone, it would end the process with status 0.
            print("Stopped by a signal, with no result.", file=sys.stderr)
            return TERMINATED
    if diverged:
        raise InputError(
            f"{diverged} episode(s) have a score that is NaN or infinite, so there is no mean. "
            "If adapting diverged, lower --model.inner_lr or --model.inner_steps."
        )
    return 0


class _Evaluation(NamedTuple):
    cli: Command
    run: StoredRun
    protocol: Protocol
    path: Path
    output: Path | None
    outputs: Outputs


def _prepare(command: str, run: StoredRun, options: list[str], run_dir: str, swept: bool) -> _Evaluation:
    """Everything that can be refused, before any evaluation of a sweep starts."""
    method = given_in(options).get("model")
    run = run.under(f"fewshot.{method}" if method in fewshot.__all__ else import_path(method))
    cli = EvaluateCommand(command, __doc__, run.settings, options)
    settings, output = cli.settings, cli.settings["output"] and Path(cli.settings["output"])
    if output and output.suffix.lower() != ".json":
        raise InputError(f"--output must be a .json file, but is {output}.")
    if (settings["checkpoint"], settings["run_dir"]) != (run.choice, run_dir):
        raise InputError("Give --run_dir and --checkpoint on the command line, rather than in a --config file.")
    if settings["seed_everything"] != 0:
        refuse("seed_everything", "an evaluation's episodes follow --data.eval_seed")
    check_trainer_options(settings["trainer"], False, {})
    protocol = prepare(run, settings, _SPLITS[command], cli.typed)
    changes = ({"checkpoint": ("best", "last")} if run.choice == "last" else {}) | protocol.changes
    path = run.folder.results / f"{scoring.file_name(command, changes)}.json"
    path = scoring.place_of(path, protocol.data.tasks(_SPLITS[command]).fingerprint)
    if output and swept:
        output = output.with_stem(scoring.file_name(output.stem, changes))
    outputs = Outputs(overwrite=settings["overwrite"])
    if output and output.resolve() != path.resolve():
        outputs.claim(output)
    pictures = (
        file for file in path.parent.glob(f"{path.stem}-*") if re.fullmatch(_PICTURE, file.name[len(path.stem) :])
    )
    for file in (path, *pictures):
        outputs.check(file)
    return _Evaluation(cli, run, protocol, path, output, outputs)


def _evaluate(evaluation: _Evaluation, split: Split) -> int:
    """Score, write, and return the number of episodes that diverged."""
    cli, run, protocol, *_ = evaluation
    trainer = cli.build_trainer([], logger=False, enable_checkpointing=False)
    result = scoring.score(run, protocol, split, trainer)
    if not trainer.is_global_zero:
        return 0
    print(*protocol.remarks, headline(result), sep="\n")
    _write(result, evaluation)
    return result.diverged


def _write(result: Result, evaluation: _Evaluation) -> None:
    _, _, protocol, path, output, outputs = evaluation
    if output:
        outputs.write(output, result.to_bytes())
        print(f"Wrote {output}")
    try:
        outputs.write(path, result.to_bytes())
    except OSError as error:
        if output:
            return
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file with --output.") from error
    print(f"Wrote {path}")
    for name, figure in evaluation_figures(protocol.learner, protocol.data, result.split).items():
        save_figure(figure, picture := path.with_name(f"{path.stem}-{name}.png"), outputs)
        print(f"Wrote {picture}")
        if name == "adaptation":
            save_figure(figure, picture.with_suffix(".pdf"), outputs)
    if gif := rollout_gif(protocol.learner, protocol.data, result.split):
        outputs.write(picture := path.with_name(f"{path.stem}-rollout.gif"), gif)
        print(f"Wrote {picture}")
