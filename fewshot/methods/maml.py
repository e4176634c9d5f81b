"""Model-agnostic meta-learning."""

from fewshot.inner_loop import InnerLoopLearner


class MAML(InnerLoopLearner):
    """Learns a starting point from which a few gradient steps fit a new task.

        θ′ = θ − α·∇L_support(θ)        the inner step, repeated `inner_steps` times
        θ  ← θ − β·∇_θ L_query(θ′)      the outer step, through the inner gradient

    The first line is `InnerLoopLearner.update`, and the second is `MetaLearner.meta_loss`. For one
    step the meta-gradient is (I − α·H)·g, with H the support Hessian at θ and g the query gradient at θ′.

    Finn, Abbeel and Levine, "Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks", 2017.

    Example:
        >>> learner = fewshot.MAML(fewshot.MLP(1, 1), inner_steps=3)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])
    """

    second_order = True
