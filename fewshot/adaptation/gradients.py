"""Inner-loop gradients that work alone, batched, and with autograd switched off outside."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from datamodules.sampling import nested
from datamodules.sampling.nested import Nested
from fewshot.adaptation.precision import exact_kernels
from fewshot.adaptation.task import Weights, current_settings, task_settings

Loss = Callable[..., Tensor]


def grad_and_value(
    loss: Callable[[Weights, Nested, Tensor | None], Tensor],
    weights: Weights,
    names: Sequence[str],
    x: Nested,
    y: Tensor | None,
    *,
    create_graph: bool,
    recompute: bool = False,
) -> tuple[Weights, Tensor]:
    """The gradients of `loss(weights, x, y)` by the weights in `names`, and its value.

    Args:
        create_graph: Whether they can be differentiated in turn. Otherwise they are constants.
        recompute: Keep no activations for that, and compute them again in the backward pass.
    """
    order, batch = [*names, *(name for name in weights if name not in names)], (x,) if y is None else (x, y)

    def positional(*tensors: Tensor) -> Tensor:
        rest = iter(tensors[len(order) :])
        inputs, *targets = nested.each(lambda _: next(rest), batch)
        return loss(dict(zip(order, tensors, strict=False)), inputs, targets[0] if targets else None)

    tensors = [*(weights[name] for name in order), *nested.tensors(batch)]
    if recompute:
        *found, value = recomputed_gradients_and_loss(positional, tensors, len(names))
    else:
        *found, value = gradients_and_loss(positional, tensors, len(names), create_graph=create_graph)
    return dict(zip(names, found, strict=True)), value


def gradients_and_loss(loss: Loss, inputs: Sequence[Tensor], count: int, *, create_graph: bool) -> tuple[Tensor, ...]:
    """The gradients of `loss(*inputs)` by its first `count` inputs, followed by its value.

    Unless `create_graph`, the results are constants. An unused input gets a zero gradient.
    """
    if not create_graph:
        inputs = [x.detach() for x in inputs]
    if current_settings().batched:
        gradients, value = torch.func.grad_and_value(loss, tuple(range(count)))(*inputs)
        return (*gradients, value) if create_graph else tuple(x.detach() for x in (*gradients, value))
    # Plain autograd accepts every module, where torch.func does not.
    with torch.inference_mode(False), torch.enable_grad(), exact_kernels(inputs[0].device):
        inputs = [x.clone() if x.is_inference() else x for x in inputs]
        # Through views, or an input that was computed from another would add to that one's partial derivative.
        variables = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs[:count]]
        value = loss(*variables, *inputs[count:])
        if not value.requires_grad:
            return *map(torch.zeros_like, inputs[:count]), value
        found = torch.autograd.grad(value, variables, create_graph=create_graph, materialize_grads=True)
    return *found, value if create_graph else value.detach()


def recomputed_gradients_and_loss(loss: Loss, inputs: Sequence[Tensor], count: int) -> tuple[Tensor, ...]:
    """The same, differentiable, but keeping only `inputs`: the backward pass runs the step again.

    Memory then grows with an inner step's weights, not its activations. `loss` must take every
    tensor that needs a gradient as an argument.
    """
    return _Recomputed.apply(_Step(loss, count, inputs[0].device), *inputs)


class _Step:
    """One gradient computation, with all that it takes to repeat it exactly."""

    def __init__(self, loss: Loss, count: int, device: torch.device) -> None:
        self.loss, self.count, self.device = loss, count, device
        self.settings = current_settings()
        # A batched task draws no random numbers, and `vmap` would wrap the state.
        self.random_state = None if self.settings.batched else _random_state(device)

    @contextmanager
    def replay(self) -> Iterator[None]:
        with task_settings(self.settings), ExitStack() as stack:
            if self.random_state is not None:
                stack.enter_context(_restoring_random_state(self.device))
                _set_random_state(self.random_state, self.device)
            yield


class _Recomputed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(step: _Step, *inputs: Tensor) -> tuple[Tensor, ...]:
        return gradients_and_loss(step.loss, inputs, step.count, create_graph=False)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.step, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *vectors: Tensor) -> tuple[Tensor | None, ...]:
        # Copies, or `simplify` would merge this step with the first one, and keep its activations after all.
        step, inputs = ctx.step, [x.detach().clone() for x in ctx.saved_tensors]
        needed = [i for i, need in enumerate(ctx.needs_input_grad[1:]) if need]

        def projection(*variables: Tensor) -> Tensor:
            """v·∇L, whose gradient is the Hessian-vector product."""
            replaced = dict(zip(needed, variables, strict=True))
            arguments = [replaced.get(i, x) for i, x in enumerate(inputs)]
            outputs = gradients_and_loss(step.loss, arguments, step.count, create_graph=True)
            return torch.stack([(x * v).sum() for x, v in zip(outputs, vectors, strict=True)]).sum()

        with step.replay():
            *found, _ = gradients_and_loss(projection, [inputs[i] for i in needed], len(needed), create_graph=False)
        by_position = dict(zip(needed, found, strict=True))
        return None, *map(by_position.get, range(len(inputs)))


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _set_random_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def _restoring_random_state(device: torch.device) -> AbstractContextManager[Any]:
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Within this block, random operations on `device` follow `seed`. The generator is then restored."""
    with _restoring_random_state(device):
        (torch.default_generator if device.type == "cpu" else torch.get_device_module(device)).manual_seed(seed)
        yield
