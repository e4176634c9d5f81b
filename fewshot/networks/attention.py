"""The transformer layer of the methods that read a support set."""

import torch.nn.functional as F
from torch import Tensor, nn

from datamodules import InputError
from datamodules.errors import require_at_least, require_at_most


class AttentionLayer(nn.Module):
    """A pre-norm transformer layer in which `tokens` attend to `context`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        # Attention starts as a similarity, which spares training the long plateau of finding that out.
        nn.init.eye_(self.query.weight)
        nn.init.eye_(self.key.weight)

    def forward(self, tokens: Tensor, context: Tensor | int) -> Tensor:
        """`context` is other tokens, or how many of the first of these are attended to."""
        normed = self.norm(tokens)
        context = normed[:context] if isinstance(context, int) else self.norm(context)
        query, key, value = (
            x.unflatten(1, (self.heads, x.shape[1] // self.heads)).transpose(0, 1)
            for x in (self.query(normed), self.key(context), self.value(context))
        )
        attention = F.softmax(query @ key.mT / query.shape[-1] ** 0.5, dim=-1)
        tokens = tokens + self.mix((attention @ value).transpose(0, 1).flatten(1))
        return tokens + self.feed_forward(tokens)


def attention_layers(layers: int, width: int, heads: int) -> nn.ModuleList:
    require_at_least(1, width=width, layers=layers, heads=heads)
    require_at_most(1000, layers=layers)
    if width % heads:
        raise InputError(f"width must be a multiple of heads, but {width} is not one of {heads}.")
    return nn.ModuleList(AttentionLayer(width, heads) for _ in range(layers))
