"""How a learner's tasks run, and what a method says of their cost."""

from typing import Literal, NamedTuple

Mode = Literal["eager", "traced", "compiled"]


class Plan(NamedTuple):
    """How tasks run.

    Attributes:
        tasks_per_chunk: Up to this many run together under `vmap`. One at a time is a plain loop.
        mode: A `traced` step replays recorded operations, free of Python and autograd overhead: on a GPU, as a
            CUDA graph. A `compiled` one also fuses them.
        device: The kind of device that it was chosen for.
    """

    tasks_per_chunk: int = 1
    mode: Mode = "eager"
    device: str = "cpu"


class Footprint(NamedTuple):
    """What a method holds in memory for one task. Memory estimates and the plan follow from it.

    Attributes:
        weight_copies: Values for each trainable weight.
        support_passes: Passes over the support set whose activations are kept.
        values_per_pair: Values for each pair of a query and a support example.
        inner_steps: The length of any inner loop in training.
        recomputes: Whether it saves memory by recomputing activations, which a trace would undo.
    """

    weight_copies: int = 0
    support_passes: int = 0
    values_per_pair: int = 0
    inner_steps: int = 0
    recomputes: bool = False
