"""Methods that predict a distribution, or a label in a new group."""

import numpy as np
import pytest
import scipy.stats
import torch
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

import datamodules
import fewshot
from fewshot.adaptation.widths import Widths, evidence
from fewshot.execution.batching import MetaGradient
from fewshot.interfaces.plan import Plan
from tests.helpers import REGRESSORS, assert_matches_finite_differences, double, trainer


def functions(**options):
    sizes = {"shots": 6, "queries": 4, "tasks_per_step": 3, "val_episodes": 2, "test_episodes": 5}
    return datamodules.GaussianProcess(**sizes | options)


@pytest.fixture(scope="module", params=REGRESSORS)
def trained(request):
    torch.manual_seed(0)
    learner, fit = REGRESSORS[request.param](), trainer(2, precision="64-true")
    fit.fit(learner, functions())
    return learner, fit


def test_a_query_is_answered_alone_whatever_the_order_of_the_support_set(trained, tmp_path):
    learner, (x, y, queries, _) = trained[0].eval(), double(functions().episode("test", 0))
    together = learner.adapt(x, y)(queries)
    assert_close(torch.cat([learner.adapt(x.flip(0), y.flip(0))(query[None]) for query in queries]), together)
    normal = learner.predictive(x, y)(queries)
    assert_close(torch.cat([normal.mean, normal.stddev.log()], 1), together)
    trained[1].save_checkpoint(tmp_path / "a.ckpt")
    assert torch.equal(fewshot.load(tmp_path / "a.ckpt").adapt(x, y)(queries), together)


def test_the_meta_gradient_is_right_and_the_same_however_tasks_run(trained):
    learner, batch = trained[0].train(), functions().train_dataloader()[0].groups[0]
    batch.drawn = double(batch.drawn)
    assert_matches_finite_differences(learner, batch.drawn.select(0), rtol=1e-4)
    looped = MetaGradient(learner, learner.training_outcome, Plan(1))(batch)
    assert learner.plan.tasks_per_chunk > 1
    for plan in (Plan(3), Plan(3, "traced")):
        assert_close(MetaGradient(learner, learner.training_outcome, plan)(batch), looped)


def test_repeated_inputs_a_constant_target_and_no_example_give_finite_answers(trained):
    learner, x = trained[0].eval(), torch.zeros(40, 1, dtype=torch.float64)
    cases = [(x, x + 2), (x, torch.randn_like(x))] + [(x[:0], x[:0])] * learner.takes_empty_support
    for support in cases:
        assert learner.adapt(*support)(torch.tensor([[0.0], [1e4]]).double()).isfinite().all()
    with pytest.raises(fewshot.InputError, match="floating-point target"):
        learner.adapt(x, torch.zeros(40).long())(x)


@pytest.mark.parametrize("name", REGRESSORS)
def test_a_resumed_run_ends_where_an_unbroken_one_does(name, tmp_path):
    def fitted(steps, **options):
        torch.manual_seed(0)
        learner, fit = REGRESSORS[name](), trainer(steps, limit_val_batches=0)
        fit.fit(learner, functions(shots=(3, 9), queries=None, tasks_per_step=16), **options)
        fit.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return learner.state_dict()

    whole, _ = fitted(3), fitted(2)
    assert_close(fitted(3, ckpt_path=tmp_path / "2.ckpt"), whole, rtol=0, atol=0)


def test_the_gaussian_process_equals_scikit_learns_and_weighs_its_kernels_by_their_likelihoods():
    learner = fewshot.DeepKernelGP(fewshot.MLP(1, hidden=[]), kernels=3).double()
    x, y, queries, targets = episode = double(functions().episode("test", 0))
    means, stds, evidences, joints = [], [], [], []
    for length, scale, noise in zip(
        learner.log_length.exp(), learner.log_scale.exp(), learner.log_noise.exp(), strict=True
    ):
        kernel = scale.item() ** 2 * kernels.RBF(length.item()) + kernels.WhiteKernel(noise.item() ** 2)
        process = GaussianProcessRegressor(kernel, optimizer=None).fit(x, y)
        mean, std = process.predict(queries.numpy(), return_std=True)
        means.append(mean), stds.append(std), evidences.append(process.log_marginal_likelihood_value_)
        joints.append(process.fit(torch.cat([x, queries]), torch.cat([y, targets])).log_marginal_likelihood_value_)
    weights, normal = scipy.special.softmax(evidences), learner.predictive(x, y)(queries)
    mean = weights @ means
    assert normal.mean[:, 0].tolist() == pytest.approx(mean, abs=1e-5)
    assert normal.variance[:, 0].tolist() == pytest.approx(
        weights @ (np.square(stds) + np.square(means - mean)), abs=1e-5
    )
    assert learner.meta_loss(episode).loss.item() == pytest.approx(
        -scipy.special.logsumexp(joints, b=1 / 3) / 10, abs=1e-5
    )


def test_mixed_effects_is_a_multivariate_t_and_predicts_its_conditional_moments():
    learner = fewshot.MixedEffects(fewshot.MLP(1, 4), input_shape=[1], shrinkage=0).double()
    with torch.no_grad():
        for weight in learner.parameters():
            weight += 0.2 * torch.randn_like(weight)
        x, y, queries, targets = episode = double(functions(queries=1).episode("test", 0))
        every = torch.cat([x, queries])
        curve, basis, noise = learner._terms(every, learner.network(every))
        shape = basis @ basis.T + noise[:, 0].square().diag()
        joint = scipy.stats.multivariate_t(curve[:, 0], shape, learner._freedom.item())
        expected = -joint.logpdf(torch.cat([y, targets])[:, 0]) / 7 - np.log(2 * np.pi) / 2
        assert learner.meta_loss(episode).loss.item() == pytest.approx(expected)
        grid = np.linspace(-40, 40, 40001)
        density = joint.pdf(np.c_[np.tile(y.T, (len(grid), 1)), grid])
        normal, mean = learner.predictive(x, y)(queries), np.average(grid, weights=density)
        assert normal.mean.item() == pytest.approx(mean, abs=1e-5)
        assert normal.variance.item() == pytest.approx(np.average((grid - mean) ** 2, weights=density), rel=1e-4)


def test_mixed_logistic_finds_the_most_probable_coefficients(monkeypatch):
    monkeypatch.setattr("fewshot.methods.mixed_logistic._NEWTON_STEPS", 300)
    learner = fewshot.MixedLogistic(fewshot.MLP(2, 3), input_shape=[2], outputs=3).double()
    torch.nn.init.zeros_(learner.linear.bias)
    x, y = torch.randn(30, 2).double(), torch.arange(30) % 3
    basis = torch.nn.functional.pad(x, (1, 0), value=1.0) @ learner.spread.detach()
    expected = LogisticRegression(fit_intercept=False, tol=1e-10).fit(basis, y).predict_proba(basis)
    assert learner.adapt(x, y)(x).softmax(1).detach().numpy() == pytest.approx(expected, abs=1e-6)
    assert not learner.adapt(x[:0], y[:0])(x).any()
    assert_matches_finite_differences(learner, datamodules.Episode(x[:4], y[:4] % 2, x[4:], y[4:]))


def test_the_gaussian_objective_scores_as_scipy_does_and_pools_its_coverage():
    learner, data = REGRESSORS["dkt"](), functions(shots=(3, 46), queries=None, test_episodes=12)
    [found] = trainer().test(learner, data, verbose=False)
    scores, covered = [], []
    for x, y, queries, targets in (data.episode("test", i) for i in range(12)):
        mean, log_std = learner.adapt(x, y)(queries).detach().T
        normal = scipy.stats.norm(mean, log_std.exp())
        scores.append(normal.logpdf(targets[:, 0]).mean())
        covered += (abs(normal.cdf(targets[:, 0]) - 0.5) <= 0.45).tolist()
    assert found["test/log_likelihood"] == pytest.approx(np.mean(scores), abs=1e-5)
    assert found["test/coverage"] == pytest.approx(np.mean(covered))


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("rbf", kernels.RBF(0.4)),
        ("matern", kernels.Matern(0.4, nu=2.5)),
        ("periodic", kernels.ExpSineSquared(0.4, 0.3)),
    ],
)
def test_functions_have_the_stated_kernel(name, kernel):
    data = functions(kernel=name, length=(0.4, 0.4), scale=(0.5, 0.5), period=(0.3, 0.3), noise=0.1, shots=20)
    whitened = []
    for x, y, *_ in (double(data.episode("train", i)) for i in range(100)):
        whitened.append(np.linalg.solve(np.linalg.cholesky(0.25 * kernel(x.numpy()) + 0.01 * np.eye(20)), y))
    assert scipy.stats.kstest(np.ravel(whitened), "norm").pvalue > 0.01


def test_sizes_follow_the_protocol_and_a_batch_holds_the_same_episodes():
    data = datamodules.GaussianProcess(tasks_per_step=24)
    shots, queries = np.array([[len(part) for part in data.episode("test", i)[1::2]] for i in range(400)]).T
    assert (shots.min(), shots.max(), queries.min(), (shots + queries).max()) == (3, 46, 3, 49)
    groups = data.train_dataloader()[1].groups
    assert [len(group) for group in groups] == [8, 16]
    assert_close(groups[1].episodes.select(2), data.episode("train", 34), rtol=0, atol=0)


def test_widths_recover_how_errors_grow_with_distance():
    known = torch.cat([evidence(torch.randn(n % 5, 2), 3 * torch.randn(100, 2), None) for n in range(100)])
    truth = Widths([-2.0, 0.0, 0.5, 0.2, *torch.linspace(0.8, 0, 14).tolist()], 4.0)
    errors = truth.scales(known) * torch.distributions.StudentT(4.0).sample([len(known)])
    found = Widths.fit(known, errors, torch.ones(len(known)), has_variance=False)
    assert (found.scales(known) / truth.scales(known)).log().abs().max() < 0.25
    assert found.freedom == pytest.approx(4, abs=0.5)
    assert (errors.abs() < found.scales(known) * found.quantile(0.9)).float().mean() == pytest.approx(0.9, abs=0.01)


def test_cavia_equals_a_network_that_has_the_context_among_its_inputs():
    learner = fewshot.CAVIA(fewshot.MLP(1, 1, hidden=[5]), context=3, inner_lr=0.3, inner_steps=2).double()
    x, y, queries, _ = episode = double(functions().episode("test", 0))
    first, context = learner.network.body[0], torch.zeros(3).double().requires_grad_()
    weight = torch.cat([first.weight, learner.shifts[0].weight], 1)

    def network(x, context):
        return learner.network.head((torch.cat([x, context.expand(len(x), 3)], 1) @ weight.T + first.bias).relu())

    for _ in range(2):
        context = context - 0.3 * torch.autograd.grad((network(x, context) - y).square().mean(), context)[0]
    assert_close(learner.adapt(x, y)(queries), network(queries, context))
    assert_matches_finite_differences(learner, episode)
