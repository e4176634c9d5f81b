"""The methods that fit a head on shared features."""

import copy
import math

import numpy as np
import pytest
import sklearn.linear_model
import sklearn.neighbors
import torch
from torch import nn
from torch.testing import assert_close

import datamodules
import fewshot
from tests.helpers import (
    METHODS,
    Patterns,
    assert_matches_finite_differences,
    conv,
    double,
    meta_gradient,
    trainer,
)

RAW = nn.Identity()


def subspace(**options):
    return double(datamodules.Subspace(**options).episode("val", 0))


@pytest.mark.parametrize("name", ["protonet", "matching", "matching-context", "ridge", "logistic", "incontext"])
def test_the_gradient_equals_finite_differences(name):
    assert_matches_finite_differences(METHODS[name](conv).double(), double(Patterns().episode("val", 0)), rtol=1e-4)


def test_prototypes_are_a_linear_classifier():
    x, y, queries, _ = subspace(shots=3)
    centres = torch.stack([x[y == k].mean(0) for k in range(5)])
    linear = queries @ (2 * centres).T - centres.square().sum(1)
    assert_close(fewshot.ProtoNet(RAW).adapt(x, y)(queries).log_softmax(1), linear.log_softmax(1))


def test_a_linear_embeddings_gradient_has_its_closed_form():
    x, y, queries, labels = episode = subspace(shots=2)
    embedding = nn.Linear(40, 40, bias=False).double()
    u = queries[:, None] - torch.stack([x[y == k].mean(0) for k in range(5)])
    g = ((-embedding(u).square().sum(2)).softmax(1) - nn.functional.one_hot(labels)) / len(queries)
    expected = -2 * embedding.weight @ torch.einsum("qk,qki,qkj->ij", g, u, u)
    assert_close(meta_gradient(fewshot.ProtoNet(embedding), episode), expected.flatten())


def test_with_one_shot_matching_and_prototypes_agree():
    x, y, queries, _ = subspace()
    matching = fewshot.MatchingNetwork(RAW, distance="euclidean", temperature=1.0)
    assert_close(matching.adapt(x, y)(queries), fewshot.ProtoNet(RAW).adapt(x, y)(queries).log_softmax(1))


def test_cosine_attention_on_a_worked_example():
    # Cosines with the query are 0.6, 0.8 and -0.6, whatever the lengths.
    support, query = torch.tensor([[2.0, 0], [0, 5], [-7, 0]]), torch.tensor([[3.0, 4]])
    predict = fewshot.MatchingNetwork(RAW, temperature=1.0).adapt(support, torch.tensor([0, 1, 0]))
    sums = torch.tensor([[math.exp(0.6) + math.exp(-0.6), math.exp(0.8)]])
    assert_close(predict(query).exp(), sums / sums.sum())


def test_full_context_with_silent_lstms_is_plain_matching_and_otherwise_reads_the_other_examples():
    x, y, queries, _ = subspace()
    learner = fewshot.MatchingNetwork(RAW, full_context=True, features=40).double()
    moved = torch.cat([x[:4], x[4:] + 1])
    assert not torch.allclose(learner.context.read_support(x)[0], learner.context.read_support(moved)[0])
    for weight in learner.parameters():
        nn.init.zeros_(weight)
    assert_close(learner.adapt(x, y)(queries), fewshot.MatchingNetwork(RAW).adapt(x, y)(queries))


@pytest.mark.parametrize("shots", [2, 20], ids=["dual", "primal"])
def test_ridge_equals_scikit_learns(shots):
    x, y, queries, _ = subspace(shots=shots)
    learner, targets = (
        fewshot.Ridge(RAW, regulariser=3.0, scale=1.0).double(),
        torch.randn(len(x), 2).double(),
    )
    for given, fitted in ((y, nn.functional.one_hot(y)), (targets, targets)):
        expected = sklearn.linear_model.Ridge(alpha=3.0).fit(x.numpy(), fitted.numpy()).predict(queries.numpy())
        assert_close(learner.adapt(x, given)(queries), torch.from_numpy(expected), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("regulariser", [1e-4, 0.1, 100.0])
@pytest.mark.parametrize("shots", [2, 30])
def test_logistic_equals_scikit_learns(shots, regulariser):
    x, y, queries, _ = subspace(shots=shots)
    x, y = x[1:], y[1:]  # Unequal classes, so that the bias matters.
    model = sklearn.linear_model.LogisticRegression(C=1 / (regulariser * len(x)), solver="newton-cg", tol=1e-12)
    expected = torch.from_numpy(model.fit(x.numpy(), y.numpy()).predict_proba(queries.numpy()))
    ours = fewshot.Logistic(regulariser=regulariser).double().adapt(x, y)(queries).softmax(1)
    assert_close(ours, expected, rtol=0, atol=1e-5)


def test_the_regularisers_gradient_equals_finite_differences():
    assert_matches_finite_differences(fewshot.Logistic().double(), subspace(shots=5), directions=1, rtol=1e-4)


def test_simpleshot_is_scikit_learns_nearest_centroid_on_centred_unit_features():
    x, y, queries, _ = subspace(shots=3)
    learner = fewshot.SimpleShot(RAW, classes=9, features=40).double()
    learner.centre.normal_(std=3)
    support, asked = (nn.functional.normalize(part - learner.centre).numpy() for part in (x, queries))
    expected = sklearn.neighbors.NearestCentroid().fit(support, y.numpy()).predict(asked)
    assert learner.adapt(x, y)(queries).argmax(1).tolist() == expected.tolist()


def test_simpleshots_centre_approaches_the_mean_training_feature():
    learner, data = (
        fewshot.SimpleShot(RAW, classes=24, features=256),
        Patterns(supervised_batch=96, tasks_per_step=1),
    )
    data.tasks("train").augment = None
    trainer(300, limit_val_batches=0).fit(learner, data)
    assert_close(learner.centre, data.tasks("train").items.rows.mean(0).flatten(), rtol=0, atol=0.02)


def test_simpleshot_can_train_on_channel_means_and_compare_whole_maps_of_any_size():
    (network := nn.Flatten()).channels = 4
    learner = fewshot.SimpleShot(network, classes=3, average=True)
    small, y = torch.rand(6, 4, 2, 2), torch.arange(6) % 3
    outcome = learner.meta_loss(datamodules.Episode(small, y, small[:0], y[:0]))
    assert_close(outcome.loss, nn.functional.cross_entropy(learner.classifier(small.mean((2, 3))), y))
    learner.centre = torch.rand(4)
    x, queries = torch.rand(6, 4, 3, 3), torch.rand(50, 4, 3, 3)
    support, asked = (
        nn.functional.normalize((part - learner.centre.view(4, 1, 1)).flatten(1)) for part in (x, queries)
    )
    expected = sklearn.neighbors.NearestCentroid().fit(support.numpy(), y.numpy()).predict(asked.numpy())
    assert learner.adapt(x, y)(queries).argmax(1).tolist() == expected.tolist()


def test_conv4s_window_averages_neighbouring_features():
    plain, smooth = (fewshot.Conv4((1, 48, 64), filters=2, window=window) for window in (1, 2))
    smooth.load_state_dict(plain.state_dict())
    x = torch.rand(3, 1, 48, 64)
    expected = plain(x).view(3, 2, 3, 4).unfold(2, 2, 1).unfold(3, 2, 1).mean((4, 5))
    assert_close(smooth(x), expected.reshape(3, smooth.features))
    with pytest.raises(datamodules.InputError, match="3×4"):
        fewshot.Conv4((1, 48, 64), window=4)


def test_in_context_ignores_the_support_order_but_not_its_labels():
    x, y, queries, _ = subspace(shots=2)
    learner, order = fewshot.InContext(fewshot.MLP(40), outputs=5).double(), torch.randperm(10)
    assert_close(learner.adapt(x[order], y[order])(queries), learner.adapt(x, y)(queries))
    assert not torch.allclose(learner.adapt(x, y[order])(queries), learner.adapt(x, y)(queries))


def test_running_statistics_are_the_mean_of_what_stock_batch_norm_gives_each_task():
    learner, data = fewshot.ProtoNet(conv().double(), lr=0.0), Patterns(tasks_per_step=3)
    copies = [copy.deepcopy(learner.network) for _ in range(3)]
    for i, stock in enumerate(copies):
        x, _, queries, _ = double(data.episode("train", i))
        stock(torch.cat([x, queries]))
    trainer(1, precision="64-true").fit(learner, data)
    mean, variance = (
        sum(getattr(c.blocks[1].norm, name) for c in copies) / 3 for name in ("running_mean", "running_var")
    )
    assert_close(learner.network.blocks[1].norm.running_mean, mean)
    # Stock batch norm stores the unbiased variance, here of 12 × 8 × 8 values.
    assert_close(learner.network.blocks[1].norm.running_var - 0.9, (variance - 0.9) * 767 / 768)


def test_mixed_effects_predicts_and_scores_as_the_gaussian_process_that_it_is():
    learner, x, y = (
        fewshot.MixedEffects(fewshot.MLP(2, 3), input_shape=[2], effects=3, knots=0, varying_noise=False).double(),
        torch.randn(9, 2).double(),
        torch.randn(9, 1).double(),
    )
    for weight in (learner.shared, learner.spread):
        torch.nn.init.normal_(weight)
    z = torch.cat([torch.ones(9, 1), x, learner.network(x)], 1)
    mean, kernel = (
        z @ learner.shared,
        z @ learner.spread @ learner.spread.T @ z.T + (2 * learner.log_noise).exp() * torch.eye(9),
    )
    expected = mean[5:] + kernel[5:, :5] @ torch.linalg.solve(kernel[:5, :5], y[:5] - mean[:5])
    torch.testing.assert_close(learner.adapt(x[:5], y[:5])(x[5:]), expected)
    likelihood = torch.distributions.MultivariateNormal(mean[:, 0], kernel).log_prob(y[:, 0]) / 9
    loss = learner.meta_loss(datamodules.Episode(x[:5], y[:5], x[5:], y[5:])).loss
    assert loss.item() == pytest.approx(-likelihood.item() - np.log(2 * np.pi) / 2)
