"""Training a run's pre-training stage, or finding it trained."""

from collections.abc import Callable
from pathlib import Path

from lightning.pytorch.plugins.environments import LightningEnvironment

from fewshot.compat.loops import as_rank_zero
from fewshot.runs.fitting import MakeTrainer, Run
from fewshot.runs.folder import Config
from fewshot.runs.resolving import Request, resolve_run
from fewshot.runs.signals import Interrupted
from fewshot.runs.sizing import Machine
from fewshot.runs.stage import stage_folder, stage_settings


class Pretraining:
    """A run's stage. Whichever process or job comes first fits it, alone. The others wait, and find it finished.

    Args:
        run: The run that starts from it.
        complete: Takes some settings, and gives them with every default, and a maker of their Trainer.
    """

    def __init__(self, run: Run, complete: Callable[[Config], tuple[Config, MakeTrainer]]) -> None:
        self._complete = complete
        settings, self._make_trainer = complete(stage_settings(run.settings))
        self._typed, self._say = [*run.settings["pretrain_options"], "trainer.precision"], run.say
        config = resolve_run(Request(settings, self._typed), Machine.here())
        for remark in config.remarks:
            self._say(remark)
        self.settings = config.settings
        self.folder = stage_folder(run.folder.path.absolute().parent, self.settings, config.data)

    def finish(self) -> Path:
        """Train whatever is left of it, and return its folder."""
        path, say = self.folder.path, self._say
        with self.folder.in_turn(lambda: say(f"Waiting for another process to finish {path}.")):
            stage = Run(self.folder, Request(self.settings, self._typed), say)
            if stage.already_finished():
                say(f"Starting from the finished stage in {path}.")
                return path
            with as_rank_zero():
                say(f"Pre-training first: {self.settings['trainer']['max_steps']:,} steps, in {path}.")
                earlier = Pretraining(stage, self._complete) if stage.needs_stage else None
                try:
                    stage.train(self._make_trainer, earlier, [LightningEnvironment()])
                except Interrupted as stop:
                    raise Interrupted(f"Pre-training is unfinished. {stop}") from None
        return path
