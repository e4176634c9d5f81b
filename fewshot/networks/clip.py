"""A model that puts images and texts in one space, from OpenCLIP."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules import InputError
from datamodules.storage.hub import loading

DEFAULT_CLIP = "timm/vit_base_patch32_clip_224.openai"
# A name's vector is the mean over these, which is steadier than any one.
_TEMPLATES = "a photo of a {}.", "a blurry photo of the {}.", "an image of {}."
_TEXTS_AT_ONCE = 64


class ImagesAndTexts(nn.Module):
    """Its weights are the image tower's, which takes images in [0, 1]. `of_names` runs the text tower.

    Attributes:
        config: The publisher's preprocessing.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str) -> None:
        if not find_spec("open_clip"):
            raise InputError(
                "Class names for images need the `clip` extra. In a clone of fewshot: pip install '.[clip]'"
            )
        import open_clip

        super().__init__()
        self.source = name if ":" in name else f"hf-hub:{name}"
        try:
            with loading(name):
                model: Any = open_clip.create_model(self.source).eval().requires_grad_(False)
        except InputError as error:
            raise InputError(
                f"{error} To read class names too, it must be an OpenCLIP model, as {DEFAULT_CLIP} is."
            ) from error
        self.visual, self._encode_text, self.config = model.visual, model.encode_text, model.visual.preprocess_cfg
        self.size = max(self.config["size"]) if isinstance(self.config["size"], Sequence) else self.config["size"]
        for buffer, key in (("mean", "mean"), ("deviation", "std")):
            self.register_buffer(buffer, torch.tensor(self.config[key]).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.visual((x - self.mean) / self.deviation)

    def of_names(self, names: Sequence[str]) -> Tensor:
        """A unit vector for each, on the CPU."""
        import open_clip

        with loading(self.source):
            tokens = open_clip.get_tokenizer(self.source)([form.format(name) for name in names for form in _TEMPLATES])
        vectors = torch.cat([F.normalize(self._encode_text(part)) for part in tokens.split(_TEXTS_AT_ONCE)])
        return F.normalize(vectors.unflatten(0, (len(names), -1)).mean(1))
