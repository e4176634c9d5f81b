"""Deep kernel transfer: a Gaussian process whose kernel is meta-learned."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from datamodules import Episode, InputError
from datamodules.errors import require_at_least, require_at_most
from datamodules.sampling.nested import Nested, concatenate
from datamodules.storage.memory import require_memory
from fewshot.adaptation.forward import Conditioned
from fewshot.adaptation.task import Outcome, Predictive, squared_distances
from fewshot.interfaces.plan import Footprint
from fewshot.learners.embedding import feature_size
from fewshot.learners.gaussian import GaussianLearner, normal

# The noise is at least this share of the signal, so that repeated inputs leave the kernel matrix invertible.
_LEAST_NOISE = 1e-4
# Below this many values in its kernel matrices, a task is not worth asking the system how much memory there is.
_SMALL = 2**22


class Factors(NamedTuple):
    """For each kernel: L with L·Lᵀ = K + σ²·I, and L⁻¹·(y − m)."""

    root: Tensor
    whitened: Tensor


class DeepKernelGP(GaussianLearner):
    """A Gaussian process on learned features. Adapting is exact Bayesian inference, and takes no step.

        k(x, x′) = s²·exp(−‖z − z′‖² / 2ℓ²),    z = w ⊙ f(x),    y = m + g(x) + σ·ε,    g ~ GP(0, k)

    Training maximises the marginal likelihood of each task's examples, by f, w, m, ℓ, s and σ.

    The paper has one (ℓ, s, σ) for all tasks. With several `kernels`, each has its own and a learned prior weight. A
    task weighs them by how likely they make its support set, and predicts the mean and the variance of their mixture.

    Patacchiola, Turner, Crowley, O'Boyle and Storkey, "Bayesian Meta-Learning for the Few-Shot Setting via Deep
    Kernels", 2020.

    Examples:
        >>> learner = fewshot.DeepKernelGP(fewshot.MLP(1))
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.predictive(x, y)(queries).stddev.shape
        torch.Size([10, 1])

    Args:
        network: f, a module that maps inputs to features.
        features: The size of the network's output, where the network does not state it.
        with_inputs: Put the inputs beside the features, which start with little say. It begins as a plain Gaussian
            process, and suits inputs that are a few numbers.
        input_shape: The shape of one input, under `with_inputs`. The command line takes it from the data.
        kernels: How many sets of ℓ, s and σ a task chooses among.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        features: int | None = None,
        with_inputs: bool = False,
        input_shape: list[int] | None = None,
        kernels: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        require_at_least(1, kernels=kernels)
        require_at_most(1000, kernels=kernels)
        if with_inputs and not input_shape:
            raise InputError("with_inputs needs `input_shape`, the shape of one input.")
        self.with_inputs, features = with_inputs, feature_size(network, features)
        inputs = math.prod(input_shape or ()) if with_inputs else 0
        say = [inputs**-0.5 for _ in range(inputs)] + [(0.1 if inputs else 1) * features**-0.5] * features
        self.log_relevance = nn.Parameter(torch.tensor(say).log())
        # Lengths are spread evenly, and scales by the golden ratio, so that the pairs cover the plane.
        place = torch.arange(kernels) - (kernels - 1) / 2
        self.log_length = nn.Parameter(2.5 * place / kernels - 0.5)
        self.log_scale = nn.Parameter(2 * ((0.618 * place + 0.5) % 1 - 0.5) - 0.5)
        self.log_noise = nn.Parameter(torch.full((kernels,), -2.0))
        self.prior_logits = nn.Parameter(torch.zeros(kernels))
        self.mean = nn.Parameter(torch.zeros(()))

    def posterior(self, support_x: Nested, support_y: Tensor) -> Predictive:
        embed = self.conditioned(support_x)
        support = self._points(embed, support_x)
        fit = self._fit(support, support_y)
        weights = self._log_joint(fit).softmax(0)[:, None, None]
        identity = torch.eye(len(support)).to(support)
        inverse_root = torch.linalg.solve_triangular(fit.root, identity, upper=False)

        def predictive(query_x: Nested) -> Normal:
            cross = self._kernel(self._points(embed, query_x), support) @ inverse_root.mT
            means = self.mean + cross @ fit.whitened
            unexplained = (self._signal_variance - cross.square().sum(2, keepdim=True)).clamp(min=0)
            mean = (weights * means).sum(0)
            variance = (weights * (unexplained + self._noise_variance + (means - mean).square())).sum(0)
            return normal(mean.to(support_y.dtype), variance.sqrt().to(support_y.dtype))

        return predictive

    def meta_loss(self, episode: Episode) -> Outcome:
        """Minus the log marginal likelihood of all the task's examples, for each value."""
        x, y = concatenate([episode[:2], episode[2:]])
        log_likelihood = self._log_joint(self._fit(self._points(self.conditioned(x), x), y)).logsumexp(0)
        return Outcome((-log_likelihood / y.numel()).to(y.dtype))

    def _points(self, embed: Conditioned, x: Nested) -> Tensor:
        """z, in float64: with little noise, a kernel matrix is too ill-conditioned for float32."""
        features = embed(x).flatten(1)
        if self.with_inputs:
            features = torch.cat([x.flatten(1), features], 1)
        return (features * self.log_relevance.exp()).double()

    @property
    def _signal_variance(self) -> Tensor:
        return (2 * self.log_scale.double()).exp()[:, None, None]

    @property
    def _noise_variance(self) -> Tensor:
        return (2 * self.log_noise.double()).exp()[:, None, None] + _LEAST_NOISE**2 * self._signal_variance

    def _kernel(self, a: Tensor, b: Tensor) -> Tensor:
        """(kernels, a, b)."""
        lengths = (2 * self.log_length.double()).exp()[:, None, None]
        return self._signal_variance * (squared_distances(a, b) / (-2 * lengths)).exp()

    def _fit(self, points: Tensor, y: Tensor) -> Factors:
        if (values := len(self.log_length) * len(y) ** 2) > _SMALL:
            require_memory(4 * 8 * values, f"A Gaussian process on {len(y):,} examples", "Use fewer, or MixedEffects.")
        covariance = self._kernel(points, points) + self._noise_variance * torch.eye(len(y)).to(points)
        root = torch.linalg.cholesky_ex(covariance).L
        return Factors(root, torch.linalg.solve_triangular(root, (y - self.mean).double(), upper=False))

    def _log_joint(self, fit: Factors) -> Tensor:
        """For each kernel, the log of its prior weight times the likelihood of the examples."""
        examples, targets = fit.whitened.shape[1:]
        log_determinant = 2 * fit.root.diagonal(dim1=1, dim2=2).log().sum(1)
        constants = targets * (log_determinant + examples * math.log(2 * math.pi))
        return self.prior_logits.log_softmax(0) - (fit.whitened.square().sum((1, 2)) + constants) / 2

    def footprint(self, training: bool) -> Footprint:
        return super().footprint(training)._replace(values_per_pair=4 * len(self.log_length))
