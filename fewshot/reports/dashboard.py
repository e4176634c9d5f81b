"""TensorBoard's figures and hyperparameters. The learner logs the scalars itself."""

import io
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image

from datamodules import EpisodicDataModule, TaskStream
from fewshot.learners.learner import Learner
from fewshot.methods.maml import MAML
from fewshot.recipes.building import flatten
from fewshot.recipes.recording import describe
from fewshot.reports.films import rollout_gif
from fewshot.reports.movement import layer_movement


class Dashboard(Callback):
    """After each validation, shows the adaptation curve, a few episodes, and how far each layer moves.

    Examples:
        >>> trainer = lightning.Trainer(callbacks=[fewshot.Dashboard()])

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
        for logger in trainer.loggers if self.settings else ():
            if not isinstance(logger, TensorBoardLogger):
                logger.log_hyperparams(shown)
        names = ["val/loss", "train/loss"]
        if isinstance(learner, Learner) and isinstance(data := getattr(trainer, "datamodule", None), TaskStream):
            names += [f"val/{name}" for name in learner.ranking(data)[1]]
        for writer in _writers(trainer):
            for summary in hparams(shown, dict.fromkeys(names, 0)):
                writer.file_writer.add_summary(summary)

    def on_validation_end(self, trainer: Trainer, learner: LightningModule) -> None:
        data, writers = getattr(trainer, "datamodule", None), _writers(trainer)
        if writers and not trainer.sanity_checking and isinstance(data, TaskStream):
            from fewshot.reports.figures import evaluation_figures  # matplotlib is slow to import.

            assert isinstance(learner, Learner)
            for name, figure in evaluation_figures(learner, data, "val").items():
                for writer in writers:
                    writer.add_figure(f"val/{name}", figure, trainer.global_step, close=False)
            if isinstance(learner, MAML) and isinstance(data, EpisodicDataModule):
                for layer, distance in layer_movement(learner, data, "val").items():
                    for writer in writers:
                        writer.add_scalar(f"movement/{layer}", distance, trainer.global_step)
            if gif := rollout_gif(learner, data, "val"):
                for writer in writers:  # `add_video` would need MoviePy.
                    writer.file_writer.add_summary(_animation("val/rollout", gif), trainer.global_step)


def _animation(tag: str, gif: bytes) -> Any:
    from tensorboard.compat.proto.summary_pb2 import Summary

    width, height = Image.open(io.BytesIO(gif)).size
    image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
    return Summary(value=[Summary.Value(tag=tag, image=image)])


def _writers(trainer: Trainer) -> list[Any]:
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if isinstance(logger, TensorBoardLogger)]
