"""TensorBoard's figures and hyperparameters. The learner logs the scalars itself."""

from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from datamodules import EpisodicDataModule
from fewshot.learner import MetaLearner
from fewshot.recipes import describe
from fewshot.runs.folder import flatten


class Dashboard(Callback):
    """Draws the adaptation curve and a few episodes after each validation.

    Args:
        settings: The hyperparameters to show. By default, the learner's.
    """

    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        self.settings = settings

    def on_train_start(self, trainer: Trainer, learner: LightningModule) -> None:
        # Not `log_hyperparams`, which would also plot a placeholder value for each metric.
        from torch.utils.tensorboard.summary import hparams

        settings = flatten(self.settings or {"model": describe(learner)})
        shown = {k: v if type(v) in (int, float) else str(v) for k, v in settings.items() if v is not None}
        for writer in _writers(trainer):
            for summary in hparams(shown, dict.fromkeys(("val/loss", "val/accuracy", "train/loss"), 0)):
                writer.file_writer.add_summary(summary)

    def on_validation_end(self, trainer: Trainer, learner: LightningModule) -> None:
        data, writers = getattr(trainer, "datamodule", None), _writers(trainer)
        if writers and not trainer.sanity_checking and isinstance(data, EpisodicDataModule):
            from fewshot.figures import evaluation_figures  # matplotlib is slow to import.

            assert isinstance(learner, MetaLearner)
            for name, figure in evaluation_figures(learner, data, "val").items():
                for writer in writers:
                    writer.add_figure(f"val/{name}", figure, trainer.global_step, close=False)


def _writers(trainer: Trainer) -> list[Any]:
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if isinstance(logger, TensorBoardLogger)]
