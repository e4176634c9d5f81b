"""Translating between a Gymnasium environment's observations and actions, and a policy's vectors."""

from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import InputError
from datamodules.sampling.environments import Spaces

_VAST = 1e9
_SMALLEST_BYTE_IMAGE, _SMALLEST_IMAGE = 8, 16


def require_gymnasium() -> Any:
    if not find_spec("gymnasium"):
        raise InputError("This needs the `gymnasium` extra. In a clone of fewshot: pip install '.[gymnasium]'")
    import gymnasium

    return gymnasium


class Translator:
    """The spaces of one environment, which it does not keep.

    Args:
        images: Whether an observation that is an image is taken as one, rather than as so many numbers.
        format_2: Act as runs of that format did: they cut integer actions towards zero, and took any bound as it is.
    """

    def __init__(self, env: Any, images: bool = True, format_2: bool = False) -> None:
        gymnasium = require_gymnasium()
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"Expected one Gymnasium environment, and got {type(env).__name__}.")
        self._spaces = spaces = gymnasium.spaces
        self._seen, self._done = seen, done = env.observation_space, env.action_space
        if not seen.is_np_flattenable or not isinstance(done, spaces.Discrete | spaces.Box):
            raise InputError(
                f"Actions must be Discrete or a Box, and observations of a fixed size, not {done} and {seen}."
            )
        self._is_box, self.images, self.format_2 = isinstance(seen, spaces.Box), images, format_2
        image = _channels_first(seen.low).shape if images and self._is_box and _is_image(seen) else None
        discrete = isinstance(done, spaces.Discrete)
        size, bounds = (
            (int(done.n), None) if discrete else (done.low.size, (self._bound(done.low), self._bound(done.high)))
        )
        self.spaces = Spaces(int(spaces.flatdim(seen)), size, bounds, image)
        limited = env.has_wrapper_attr("_max_episode_steps")
        self.time_limit: int | None = env.get_wrapper_attr("_max_episode_steps") if limited else None
        self._white = float(seen.high.max()) if image and 0 < seen.high.max() < _VAST else 1.0

    def flattened(self, observation: Any) -> NDArray[Any]:
        """A copy, since an environment may go on to change its own. An image has its channels first, and white at 1."""
        if self.spaces.image:
            return _channels_first(np.asarray(observation, np.float32)).ravel() / self._white
        return np.array(observation if self._is_box else self._spaces.flatten(self._seen, observation)).ravel()

    def native(self, actions: NDArray[Any]) -> list[Any]:
        """Each of the actions along a first axis, as a member of the environment's space."""
        space = self._done
        if self.spaces.discrete:
            return list((actions + space.start).astype(space.dtype))
        values = np.nan_to_num(actions.astype(np.float64)).reshape(-1, *space.shape)
        values = np.clip(values if space.dtype.kind == "f" or self.format_2 else np.rint(values), space.low, space.high)
        return [np.asarray(action) for action in values.astype(space.dtype).clip(space.low, space.high)]

    def _bound(self, values: NDArray[Any]) -> tuple[float, ...]:
        """The largest number of a type stands for no bound."""
        if self.format_2:
            return tuple(values.ravel().tolist())
        most = min(_VAST, float(np.finfo(values.dtype).max)) if values.dtype.kind == "f" else _VAST
        values = values.ravel().astype(np.float64)
        return tuple(np.where(np.abs(values) >= most, np.copysign(np.inf, values), values).tolist())


def _is_image(space: Any) -> bool:
    smallest = _SMALLEST_BYTE_IMAGE if space.dtype == np.uint8 else _SMALLEST_IMAGE
    return 2 <= len(space.shape) <= 4 and min(_channels_first(space.low).shape[1:]) >= smallest


def _channels_first(pixels: NDArray[Any]) -> NDArray[Any]:
    """Stacked frames count as channels."""
    colours_last = pixels.ndim > 2 and pixels.shape[-1] < pixels.shape[-3]
    pixels = np.moveaxis(pixels, -1, -3) if colours_last else pixels
    return pixels.reshape(-1, *pixels.shape[-2:])


def one_number(value: Any, what: str) -> Any:
    """A reward or a flag, which may come as an array of one element."""
    if isinstance(value, float | int | np.generic):
        return value
    if (array := np.asarray(value)).size != 1 or array.dtype.kind not in "biuf":
        raise InputError(f"The environment's {what} must be one number, but is {value!r:.80}.")
    return array.item()
