"""Heads against EasyFSL's, on the same features."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.testing import assert_close

import datamodules
import fewshot
from tests.helpers import TRANSDUCTIVE, double, trainer

RAW = nn.Identity()


@pytest.fixture
def easy():
    return pytest.importorskip("easyfsl.methods", reason="scripts/test.sh installs EasyFSL")


@pytest.fixture(params=[0, 1])
def episode(request):
    x, y, queries, labels = double(datamodules.Subspace(shots=3, queries=6, spread=1.5).episode("val", request.param))
    return F.normalize(x.abs() + x / 2), y, F.normalize(queries.abs() + queries / 2), labels


def theirs(method, episode):
    x, y, queries, _ = episode
    torch.set_default_dtype(torch.float64)
    try:
        method.process_support_set(x, y)
        return method(queries)
    finally:
        torch.set_default_dtype(torch.float32)


def ours(learner, episode):
    return learner.double().adapt(*episode[:2])(episode[2])


def test_bdcspn(episode, easy):
    assert_close(ours(fewshot.BDCSPN(RAW, centre=False, temperature=1.0), episode), theirs(easy.BDCSPN(), episode))


def test_laplacianshot(episode, easy):
    found = ours(fewshot.LaplacianShot(RAW, centre=False, neighbours=2, strength=0.7, steps=3, rectify=True), episode)
    assert_close(found.softmax(1), theirs(easy.LaplacianShot(knn=3, inference_steps=3), episode))


def test_laplacianshot_gains_on_skewed_queries_of_real_digits():
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    random, correct = np.random.default_rng(0), np.zeros(2)
    for _ in range(60):
        rows = [random.permutation(np.flatnonzero(digits == k)) for k in random.choice(10, 5, replace=False)]
        counts = random.multinomial(75, random.dirichlet([0.3] * 5))
        support = pixels[np.concatenate([own[:5] for own in rows])], torch.arange(5).repeat_interleave(5)
        queries = pixels[np.concatenate([own[5 : 5 + n] for own, n in zip(rows, counts, strict=True)])]
        for i, head in enumerate((fewshot.LaplacianShot(RAW), fewshot.ProtoNet(RAW))):
            correct[i] += (head.adapt(*support)(queries).argmax(1).numpy() == np.repeat(range(5), counts)).sum()
    assert correct[0] > correct[1] > 0.85 * 60 * 75


def test_tim(episode, easy):
    options = {"steps": 20, "head_lr": 0.01, "temperature": 0.1, "support_weight": 1.0, "certainty_weight": 0.1}
    expected = theirs(easy.TIM(fine_tuning_steps=20, fine_tuning_lr=0.01, use_softmax=True), episode)
    assert_close(ours(fewshot.TIM(RAW, centre=False, **options), episode).softmax(1), expected, rtol=1e-5, atol=1e-6)


def test_alpha_tim_descends_its_papers_objective(episode):
    x, y, queries, _ = episode
    weight = nn.Parameter(torch.stack([x[y == k].mean(0) for k in range(5)]))
    optimiser = torch.optim.Adam([weight], 0.003)
    for _ in range(15):
        p = (5 * queries @ F.normalize(weight).T).softmax(1)
        information = ((p**3).sum(1).mean() - (p.mean(0) ** 3).sum()) / 2
        optimiser.zero_grad()
        (F.cross_entropy(5 * x @ F.normalize(weight).T, y) - information).backward()
        optimiser.step()
    assert_close(ours(fewshot.AlphaTIM(RAW, centre=False, alpha=3.0), episode), 5 * queries @ F.normalize(weight).T)


def test_ptmap(episode, easy):
    found = ours(fewshot.PTMAP(RAW, centre=False, sharpness=3.0, scalings=200), episode).softmax(1)
    assert_close(found, theirs(easy.PTMAP(lambda_regularization=3.0), episode), rtol=0, atol=1e-3)
    assert_close(found.sum(0), torch.full((5,), 6.0).double())


def test_baseline_plus_plus(episode, easy):
    learner = fewshot.BaselinePlusPlus(RAW, classes=2, features=40, head_steps=30, head_lr=0.01, temperature=0.5)
    expected = theirs(easy.Finetune(fine_tuning_steps=30, fine_tuning_lr=0.01, temperature=2.0), episode)
    assert_close(ours(learner, episode), 2 * expected)


def test_meta_baseline_and_unit_length_prototypes(episode, easy):
    assert_close(ours(fewshot.MetaBaseline(RAW, scale=1.0), episode), theirs(easy.SimpleShot(), episode))
    scaled = (3 * episode[0] ** 2, episode[1], episode[2] ** 2, None)
    expected = theirs(easy.PrototypicalNetworks(feature_normalization=2), scaled)
    assert_close(ours(fewshot.ProtoNet(RAW, unit_length=True), scaled), -expected.square())


def test_feat(episode, easy):
    from easyfsl.modules import MultiHeadAttention

    learner, attention = fewshot.FEAT(RAW, features=40, temperature=1.0), MultiHeadAttention(1, 40, 40, 40)
    for weight in attention.parameters():
        nn.init.normal_(weight)
    learner.read.weight.data = torch.cat([attention.w_qs.weight, attention.w_ks.weight, attention.w_vs.weight])
    learner.write, learner.gain, learner.shift = attention.fc, attention.layer_norm.weight, attention.layer_norm.bias
    expected = theirs(easy.FEAT(attention_module=attention).double().eval(), episode)
    assert_close(ours(learner, episode), -expected.square())


def test_relation_networks(episode, easy):
    network = nn.Identity()
    network.channels = 10
    learner = fewshot.RelationNetwork(network, hidden=7).double()
    for weight in learner.parameters():
        nn.init.normal_(weight)
    first = nn.Conv2d(20, 7, 1).double()
    first.weight.data = torch.cat([learner.read_class.weight, learner.read_query.weight], 1)[..., None, None]
    first.bias = learner.read_class.bias
    g = nn.Sequential(first, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), learner.mix, nn.ReLU(), learner.score)
    reference = easy.RelationNetworks(nn.Unflatten(1, (10, 2, 2)), feature_dimension=10, relation_module=g)
    assert_close(ours(learner, episode), theirs(reference, episode))


@pytest.mark.parametrize("cls", TRANSDUCTIVE)
def test_a_transductive_head_batches_says_what_it_is_and_does_not_train(cls):
    learner, data = cls(nn.Identity()), datamodules.Subspace(test_episodes=6, spread=1.5)
    trainer(precision="64-true").test(learner, data, verbose=False)
    x, y, queries, labels = double(data.episode("test", 4))
    predict = learner.adapt(x, y)
    assert_close(learner.scores.values["loss"][4, 0], F.cross_entropy(predict(queries), labels))
    assert_close(predict(queries.flip(0)).flip(0), predict(queries))
    assert learner.transductive and predict(queries[:1]).isfinite().all()
    with pytest.raises(fewshot.InputError, match="no training of its own"):
        trainer(1).fit(learner, data)
