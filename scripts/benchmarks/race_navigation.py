"""Time `navigation-maml` to a return of −12 after one step, on tensors and on Gymnasium, one task at a time."""

import contextlib
import io
import tempfile
import time
from typing import Any

import gymnasium
import lightning
import numpy as np
import torch

import datamodules
import fewshot
import fewshot.cli
from fewshot import presets

TARGET, EVERY, TASKS = -12, 20, 100


class Point(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gymnasium.spaces.Box(-0.1, 0.1, (2,), np.float32)

    def __init__(self, generator: np.random.Generator) -> None:
        self.goal = generator.uniform(-0.5, 0.5, 2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.position, self.steps = np.zeros(2, np.float32), 0
        return self.position, {}

    def step(self, action: np.ndarray) -> Any:
        self.position, self.steps = self.position + action.clip(-0.1, 0.1), self.steps + 1
        distance = np.linalg.norm(self.position - self.goal)
        return self.position, -distance, distance < 0.01 or self.steps == 100, False, {}


class Points(datamodules.FromGymnasium):
    def __init__(self, rollouts: int = 20, **kwargs: Any) -> None:
        super().__init__(Point, horizon=100, rollouts=rollouts, **kwargs)


class Finish(lightning.Callback):
    """Both contenders are judged on the same validation tasks, while the clock stands still."""

    class Reached(Exception):
        pass

    def on_train_start(self, *_: Any) -> None:
        self.started = time.process_time()

    def on_train_batch_end(self, trainer: lightning.Trainer, learner: Any, *_: Any) -> None:
        if trainer.global_step % EVERY == 0:
            seconds, tasks = (
                time.process_time() - self.started,
                datamodules.Navigation().environments("val", range(TASKS)),
            )
            with torch.no_grad():
                *_, (_, stage, _) = learner.play(tasks, 20, 1)
            if stage.rollouts.returns.mean() >= TARGET:
                raise self.Reached(trainer.global_step, seconds)
            self.started = time.process_time() - seconds


def main() -> None:
    fewshot.configure_process()
    tasks = presets.settings("navigation-maml")["data"]["init_args"]["tasks_per_step"]
    slow = f"--data {__name__}.Points --data.tasks_per_step {tasks} --model.tasks_per_chunk 1"
    for name, options in (("Tensors", ""), ("Gymnasium, one task at a time", slow)):
        line = f"fit --preset navigation-maml --trainer.limit_val_batches 0 {options}"
        line += f" --trainer.callbacks+ {__name__}.Finish"
        with tempfile.TemporaryDirectory() as folder:
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    fewshot.cli.run([*line.split(), "--run_dir", folder, "--trainer.enable_progress_bar", "false"])
                print(f"| {name} | not reached |")
            except Finish.Reached as reached:
                print("| {} | {} steps | {:.1f} s |".format(name, *reached.args), flush=True)


if __name__ == "__main__":
    main()
