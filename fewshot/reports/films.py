"""An episode before adapting beside one after, as a GIF, where the environment can draw itself."""

import io
from contextlib import closing

from PIL import Image, ImageDraw

from datamodules import FromGymnasium, Split, TaskStream
from datamodules.sampling.gymnasium_play import GymnasiumTasks
from fewshot.adaptation.task import no_graph
from fewshot.learners.learner import Learner
from fewshot.rl.learner import PolicyLearner

_MILLISECONDS, _PAUSE, _TITLE = 100, 1000, 18


def rollout_gif(learner: Learner, data: TaskStream, split: Split) -> bytes | None:
    """Of the split's first task."""
    if not (isinstance(data, FromGymnasium) and isinstance(learner, PolicyLearner)):
        return None
    with closing(data.task(split, 0).to(*learner.placement)) as task, no_graph():
        assert isinstance(task, GymnasiumTasks)
        task.films = []
        next(task.play(1, task.draws.fork("film")))
        if not task.films.pop():
            return None
        learner.before_and_after(task, data.rollouts)
    films = {"before adapting": task.films[0], "after adapting": task.films[-1]}
    (width, height), frames = task.films[0][0].size, []
    for moment in range(max(map(len, films.values()))):
        frames.append(frame := Image.new("RGB", (2 * width + 4, height + _TITLE), "white"))
        for side, (title, film) in enumerate(films.items()):
            frame.paste(film[min(moment, len(film) - 1)], (side * (width + 4), _TITLE))
            label = title if moment < len(film) - 1 else f"{title}: ended"
            ImageDraw.Draw(frame).text((side * (width + 4) + 4, 3), label, "black")
    durations = [_MILLISECONDS] * (len(frames) - 1) + [_PAUSE]
    options = {"save_all": True, "append_images": frames[1:], "duration": durations, "loop": 0}
    frames[0].save(file := io.BytesIO(), "GIF", **options)
    return file.getvalue()
