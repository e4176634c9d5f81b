"""Score a run's checkpoint. Options change the run's own settings, for this evaluation only."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Literal

import torch
from lightning.pytorch.cli import LightningArgumentParser

from datamodules import EpisodicDataModule, InputError, Split
from fewshot.cli.parsing import TRUST_HELP, Command, Parser
from fewshot.cli.report import describe_run, describe_scores, file_name, save
from fewshot.learner import MetaLearner
from fewshot.normalisation import require_running_statistics
from fewshot.recipes import build, check_stored
from fewshot.runs import provenance
from fewshot.runs.checkpoints import Checkpoint, find_checkpoint, read_checkpoint, restore, untrained
from fewshot.runs.folder import Config, RunFolder, differences, flatten


class EvaluateCommand(Command):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--run_dir", type=str, help="The run's folder.")
        add("--checkpoint", type=Literal["best", "last"], default="best", help="Which weights to score.")
        add("--output", type=str | None, help="Write the result to this JSON file too.")
        add("--trust", type=str, metavar="MODULE", help=TRUST_HELP)


def main(command: str, options: Sequence[str]) -> int:
    early = Parser(command, add_help=False)
    early.add_argument("--run_dir", required=not any(option.endswith(("-h", "help")) for option in options))
    early.add_argument("--checkpoint", default="best", choices=["best", "last"])
    early.add_argument("--trust", action="append", default=[])
    known = early.parse_known_args(options)[0]
    if known.run_dir is None:
        EvaluateCommand(command, __doc__, {}, options)  # Prints the help, and exits.
    folder, split = RunFolder(known.run_dir), _SPLITS[command]
    path = find_checkpoint(folder.path, known.checkpoint)
    trained, checkpoint = folder.read_config(), read_checkpoint(path)
    base = _stored_settings(trained, checkpoint, known.trust)
    cli = EvaluateCommand(command, __doc__, base, options)
    settings = cli.settings
    _apply_steps(settings["model"].get("init_args", {}), base["model"].get("init_args", {}), options)

    if settings["output"] and not settings["output"].lower().endswith(".json"):
        raise InputError(f"--output must be a .json file, but is {settings['output']}.")
    if settings["trainer"][f"limit_{split}_batches"] is not None:
        raise InputError(f"Set the length of an evaluation with --data.{split}_episodes.")
    changes = differences(base | {"checkpoint": "best"}, settings)

    learner, data = restore(checkpoint, settings["model"], None), build(settings["data"])
    _check_model_changes(learner, base["model"], settings["model"])
    data.adopt(learner.preprocessing)
    provenance.refuse_seen_classes(checkpoint["fewshot"]["run"]["trained_on"], data, split)
    learner.check(data, command)
    trainer = cli.build_trainer([], logger=False, enable_checkpointing=False)
    getattr(trainer, command)(learner, data, verbose=False)
    if trainer.is_global_zero:
        result = describe_scores(learner, data, split, settings["model"])
        result |= describe_run(folder, trained, checkpoint, path, known.checkpoint)
        if "data" not in changes and _is_other_source(data, base["data"], settings["data"], checkpoint):
            changes["root"] = None, result["data"]["fingerprint"][:8]
        save(result, folder.results / f"{file_name(command, changes)}.json", settings["output"], learner, data)
    return 0


_SPLITS: dict[str, Split] = {"validate": "val", "test": "test"}


def _stored_settings(trained: Config, checkpoint: Checkpoint, trust: Collection[str]) -> Config:
    """What evaluation takes from a run, which may be a stranger's: never its callbacks, loggers or plugins."""
    model, data = checkpoint["fewshot"]["model"], trained["data"]
    check_stored(model, trust)
    check_stored(data, trust)
    return {
        "model": model,
        "data": data,
        "trainer": {"precision": "64-true" if checkpoint["fewshot"]["float64"] else None},
    }


def _apply_steps(arguments: Config, trained: Config, options: Sequence[str]) -> None:
    """Nothing trains here, so `--model.inner_steps` can only mean the steps of this evaluation."""
    given = {option.split("=")[0].replace(".init_args", "") for option in options}
    if "--model.inner_steps" in given and "--model.eval_inner_steps" not in given and "eval_inner_steps" in trained:
        arguments |= {"eval_inner_steps": arguments["inner_steps"], "inner_steps": trained["inner_steps"]}


def _check_model_changes(learner: MetaLearner, trained: Config, asked: Config) -> None:
    """Refuse an option that would be recorded in the result and yet could not have its effect."""
    if not (changed := differences(trained, asked)):
        return
    if "normalisation" in changed and learner.normalisation == "running":
        require_running_statistics(learner.network)
    before, after = (untrained(recipe, None).state_dict() for recipe in (trained, asked))
    if not all(map(torch.equal, before.values(), after.values())):
        raise InputError(
            f"Among {', '.join(changed)} is a setting that only gives a learned weight its first value, so it "
            "cannot change after training. Set it in `fewshot fit`."
        )


def _is_other_source(data: EpisodicDataModule, trained: Config, asked: Config, checkpoint: Checkpoint) -> bool:
    """Whether a new --data.root holds other data, rather than the run's own in another place."""
    if flatten(trained).get("root") == flatten(asked).get("root"):
        return False
    with suppress(InputError):
        return data.tasks("train").fingerprint != checkpoint["fewshot"]["run"]["fingerprint"]
    return True
