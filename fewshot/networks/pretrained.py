"""Pretrained image backbones from timm."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules import InputError
from datamodules.errors import require_at_least, require_at_most
from datamodules.storage.hub import loading
from datamodules.storage.images import MAX_SIZE
from fewshot.recipes.building import weights_will_follow
from fewshot.recipes.recording import Recorded

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"


class Pretrained(Recorded, nn.Module):
    """A timm model's pooled features. It takes images in [0, 1], and resizes and standardises them itself.

    Examples:
        >>> fewshot.Pretrained("resnet18", size=32, pretrained=False)(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 512])

    Args:
        name: Any timm model, such as `resnet18.a1_in1k` or `hf-hub:timm/resnet50.a1_in1k`.
        outputs: The size of a new linear head, or null to end at the features.
        frozen: Keep the backbone's weights as they are, in training and in adaptation.
        head_std: The spread of the head's first weights. Null leaves torch's own, which BOIL needs.
        size: The side that images are resized to. By default the model's own, up to 224.
        unit_length: Scale each feature vector to length 1.
        pretrained: Start from the published weights, rather than random ones.
    """

    defined_by = ("name",)
    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        name: str = DEFAULT_BACKBONE,
        outputs: int | None = None,
        frozen: bool = True,
        size: int | None = None,
        unit_length: bool = False,
        pretrained: bool = True,
        head_std: float | None = 0.0,
    ) -> None:
        super().__init__()
        require_at_least(1, size=size, outputs=outputs)
        require_at_most(MAX_SIZE, size=size)
        self.unit_length, self.pretrained = unit_length, pretrained or None  # A run's weights may yet be loaded.
        self.backbone, self.size = _create(name, size, pretrained and not weights_will_follow())
        self.backbone.requires_grad_(not frozen)
        for buffer, key in (("mean", "mean"), ("deviation", "std")):
            values: Sequence[float] = self.backbone.pretrained_cfg[key]
            self.register_buffer(buffer, torch.tensor(values).view(-1, 1, 1))
        try:
            with torch.no_grad():
                self.features = self.backbone.eval()(torch.zeros(1, len(self.mean), self.size, self.size)).shape[1]
        except (AssertionError, RuntimeError) as error:
            raise InputError(f"{name} cannot take images of side {self.size}: {error}. Set another size.") from error
        self.head = nn.Linear(self.features, outputs) if outputs else nn.Identity()
        if isinstance(self.head, nn.Linear):
            if head_std is not None:
                nn.init.normal_(self.head.weight, std=head_std)
            nn.init.zeros_(self.head.bias)
        self.backbone.train()

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != (self.size, self.size):
            x = F.interpolate(x, (self.size, self.size), mode="bilinear")
        features = self.backbone((x - self.mean) / self.deviation)
        return self.head(F.normalize(features) if self.unit_length else features)


def published_config(name: str) -> dict[str, Any]:
    """What a timm model's publisher says of its inputs: `input_size`, `interpolation`, `crop_pct` and so on."""
    import timm  # It takes a second to import, which other runs should not pay.
    from timm.models import _hub

    source, model = timm.models.parse_model_name(name) if ":" in name else (None, name)
    if not source and not timm.is_model(name):
        raise InputError(
            f"timm has no model called {name!r}. `timm.list_pretrained()` lists them, and a name on the hub "
            "starts with hf-hub:."
        )
    with loading(name):
        if source:
            read = _hub.load_model_config_from_hf if source == "hf-hub" else _hub.load_model_config_from_path
            return timm.models.PretrainedCfg().to_dict() | read(model)[0]
        return (timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()


def _create(name: str, size: int | None, pretrained: bool) -> tuple[Any, int]:
    import timm

    config = published_config(name)
    size = size or min(224, config["input_size"][-1])
    options: dict[str, Any] = {"img_size": size} if config["fixed_input_size"] else {}
    with loading(name):
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **options), size
