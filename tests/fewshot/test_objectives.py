"""Objectives and metrics, against torch's losses and scikit-learn's scores."""

import re

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn
from torch.testing import assert_close

import datamodules
import fewshot
from tests.helpers import Patterns, assert_matches_finite_differences, conv, double, trainer


def test_multilabel_scores():
    logits, targets = 3 * torch.randn(30, 4), torch.randint(2, (30, 4))
    learner = fewshot.MAML(nn.Identity(), objective="multilabel")
    expected = {
        "loss": F.binary_cross_entropy_with_logits(logits, targets.float()).item(),
        "accuracy": 1 - metrics.hamming_loss(targets, logits > 0),
        "f1": metrics.f1_score(targets, logits > 0, average="micro"),
    }
    for kind in (torch.long, torch.bool, torch.float32):
        assert learner.query_outcome(logits, targets.to(kind)).metrics == pytest.approx(expected, rel=1e-5)


def test_dense_scores_pass_over_ignored_positions_and_absent_classes():
    logits, targets = torch.randn(3, 5, 4, 6), torch.randint(4, (3, 4, 6))
    logits[:, 4], targets[0, 0] = -9, -100
    true, chosen = targets[targets >= 0], logits.argmax(1)[targets >= 0]
    expected = {
        "loss": F.cross_entropy(logits, targets).item(),
        "accuracy": metrics.accuracy_score(true, chosen),
        "miou": metrics.jaccard_score(true, chosen, average="macro"),
    }
    found = fewshot.MAML(nn.Identity(), objective="dense").query_outcome(logits, targets).metrics
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("objective", "predictions", "targets"),
    [
        ("regression", torch.zeros(6, 1), torch.zeros(6)),
        ("regression", torch.zeros(6, 2), torch.zeros(2, 6)),
        ("classification", torch.zeros(6, 3), torch.zeros(6, 1).long()),
        ("classification", torch.zeros(6, 3), torch.zeros(6, 3)),
        ("multilabel", torch.zeros(6, 3), torch.zeros(6, 1)),
        ("dense", torch.zeros(6, 3, 4, 5), torch.zeros(6, 5, 4).long()),
    ],
)
def test_shapes_that_differ_are_never_reshaped(objective, predictions, targets):
    with pytest.raises(fewshot.InputError, match=f"{objective}.*{re.escape(str(tuple(targets.shape)))}"):
        fewshot.MAML(nn.Identity(), objective=objective).loss(predictions, targets)


def grouped(objective):
    """Twenty tasks, each of which thresholds its inputs at a level of its own."""
    x = torch.randn(400, 1, 4, 4) if objective == "dense" else torch.randn(400, 3)
    tasks = torch.arange(400) % 20
    levels = torch.linspace(-1, 1, 20)[tasks]
    y = x[:, 0] > levels[:, None, None] if objective == "dense" else x > levels[:, None]
    return datamodules.FromDataset(
        list(zip(x, y, strict=True)), labels=tasks, objective=objective, shots=10, queries=10, test_episodes=20
    )


@pytest.mark.parametrize(
    ("objective", "make", "score"),
    [
        ("multilabel", lambda: fewshot.MAML(nn.Linear(3, 3), inner_lr=2.0, inner_steps=2, lr=0.1), "f1"),
        ("multilabel", lambda: fewshot.Ridge(nn.Linear(3, 3), lr=0.02), "f1"),
        ("dense", lambda: fewshot.MAML(nn.Conv2d(1, 2, 1), inner_lr=2.0, inner_steps=2, lr=0.1), "miou"),
    ],
)
def test_the_source_declares_the_objective_and_it_is_learned_and_remembered(objective, make, score, tmp_path):
    learner, data = make(), grouped(objective)
    (fit := trainer(60, limit_val_batches=0)).fit(learner, data)
    fit.save_checkpoint(tmp_path / "a.ckpt")
    [scores] = trainer().test(learner, data, verbose=False)
    assert scores[f"test/{score}"] > 0.7 and learner.ranking(data)[0] == score and learner.plan.tasks_per_chunk > 1
    loaded = fewshot.load(tmp_path / "a.ckpt", network=make().network).double()
    assert_matches_finite_differences(loaded, episode := double(data.episode("test", 0)))
    assert loaded.meta_loss(episode).metrics[score] == pytest.approx(learner.scores.values[score][0, -1].item())


def test_targets_of_another_kind_than_the_source_declares_are_refused():
    data = datamodules.Sinusoid()
    data.objective = "classification"
    with pytest.raises(fewshot.InputError, match="integer labels"):
        trainer(1).fit(fewshot.MAML(fewshot.MLP(1, 1)), data)
    with pytest.raises(fewshot.InputError, match="only classifies"):
        trainer(1).fit(fewshot.ProtoNet(nn.Linear(3, 3)), grouped("multilabel"))


def test_a_metric_may_come_from_another_library_but_must_be_one_number_with_a_free_name():
    def scored(extra):
        learner = fewshot.ProtoNet(conv())
        learner.metrics = extra
        trainer().test(learner, Patterns(), verbose=False)
        return learner

    learner = scored(lambda p, y: {"recall": metrics.recall_score(y, p.argmax(1), average="macro")})
    x, y, queries, labels = Patterns().episode("test", 2)
    assert_close(
        learner.scores.values["recall"][2, 0], (learner.adapt(x, y)(queries).argmax(1) == labels).double().mean()
    )
    for extra, message in ((lambda p, y: {"each": p[:, 0]}, "one number"), (lambda p, y: {"data": 1.0}, "Rename")):
        with pytest.raises(fewshot.InputError, match=message):
            scored(extra)


def test_a_class_with_no_support_example_is_named_in_whichever_episode():
    class Gaps(datamodules.Tasks):
        fingerprint = ""

        def draw(self, draws, size):
            y = torch.tensor([[0, 1, 1 if index == 9 else 2] for index in draws.indices])
            return datamodules.Episode(x := torch.randn(len(y), 3, 2), y, x, y)

    data = Patterns()
    data.load = lambda split: Gaps()
    with pytest.raises(fewshot.InputError, match="Class 2 has no support example in episode 9"):
        trainer(3).fit(fewshot.ProtoNet(nn.Linear(2, 2)), data)
