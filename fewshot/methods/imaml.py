"""Implicit MAML."""

from typing import Any

from torch import Tensor, nn

from datamodules import Episode
from datamodules.errors import require_at_least, require_at_most
from datamodules.sampling.nested import Nested
from fewshot.adaptation.implicit import Damping, through_minimum
from fewshot.adaptation.task import Outcome, Weights, last
from fewshot.methods.maml import MAML, MAX_STEPS


class ImplicitMAML(MAML):
    """Pulls each task's weights towards θ, and takes the meta-gradient from where they end, whatever the path.

        φ = argmin L_support(φ) + (λ/2)·‖φ − θ‖²        by `inner_steps` gradient steps
        ∇_θ L_query(φ) = (I + H/λ)⁻¹·∇_φ L_query(φ)     by `solver_steps` of conjugate gradients

    Memory does not grow with the inner steps. A few steps seldom reach the minimum, and H may then have negative
    curvature. So the solver is damped as the authors' is, and solves with 2·I + H/(λ + 10).

    Rajeswaran, Finn, Kakade and Levine, "Meta-Learning with Implicit Gradients", 2019.

    Examples:
        >>> learner = fewshot.ImplicitMAML(fewshot.MLP(1, 1), inner_steps=5)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: A module with one output per way, or per regression target.
        inner_steps: Adaptation steps in training.
        regulariser: λ. A zero-initialised head is pulled to zero by the same share in each step as the body is to θ.
        solver_steps: Products with the Hessian H.
        damped: Whether to damp the solver. Undamped, it gives the exact gradient at a true minimum.
    """

    second_order = False

    def __init__(
        self,
        network: nn.Module,
        *,
        inner_steps: int = 10,
        regulariser: float = 2.0,
        solver_steps: int = 5,
        damped: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, inner_steps=inner_steps, **kwargs)
        require_at_least(1e-9, regulariser=regulariser, inner_lr=self.inner_lr, head_scale=self.head_scale)
        require_at_least(1, solver_steps=solver_steps)
        require_at_most(MAX_STEPS, solver_steps=solver_steps)
        self.regulariser, self.solver_steps, self.damped = regulariser, solver_steps, damped

    def _pull(self, name: str, weight: Tensor) -> float:
        return self.regulariser * (self.inner_lr / self.head_rate(len(weight)) if name in self.task_head.names else 1)

    def gradients(self, weights: Weights, x: Nested, y: Tensor | None, step: int = 0) -> tuple[Weights, Tensor]:
        (gradients, loss), prior = super().gradients(weights, x, y, step), self.initial_weights()
        offsets = {name: (weights[name] - prior.get(name, 0)).detach() for name in gradients}
        return {name: g + self._pull(name, g) * offsets[name] for name, g in gradients.items()}, loss

    def meta_loss(self, episode: Episode) -> Outcome:
        x, y, query_x, query_y = episode
        self.check_task(x, y)
        prior, found = self.initial_weights(), last(self.descend(x, y)).weights
        minimum = {name: found[name].detach() for name in [*self.adapting_weights(), *self.task_head.names]}

        def on_support(weights: Weights) -> Tensor:
            return self.inner_loss(self.predictor(x, prior | weights), x, y, prior | weights)

        def on_queries(weights: Weights) -> Outcome:
            return self.query_outcome(self.predictor(x, prior | weights)(query_x), query_y)

        outcome, pulls = on_queries(minimum), {name: self._pull(name, w) for name, w in minimum.items()}
        damping = Damping(2.0, self.regulariser / (self.regulariser + 10)) if self.damped else Damping(1.0, 1.0)
        implicit = through_minimum(
            on_support, lambda w: on_queries(w).loss, minimum, prior, pulls, self.solver_steps, damping
        )
        return outcome._replace(loss=outcome.loss + implicit)
