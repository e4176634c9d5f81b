"""What every method promises."""

import copy
import dataclasses
import inspect

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import datamodules
import fewshot
from datamodules.storage.items import ArrayItems
from fewshot.execution.batching import MetaGradient
from fewshot.interfaces.plan import Plan
from tests.helpers import METHODS, TRANSDUCTIVE, Patterns, conv, double, flat, patterns_for, trainer

LONGER = {"cavia": 300, "imaml": 200, "incontext": 200, "reptile": 300, "reptile-adam": 300, "reptile-any": 300}
LEARNERS = {
    cls for name in fewshot.__all__ if inspect.isclass(cls := getattr(fewshot, name)) and "methods" in cls.__module__
}


@pytest.fixture(scope="module", params=METHODS)
def trained(request):
    """Two float64 steps of a stock Trainer, so that state and statistics are no longer at their start."""
    torch.manual_seed(0)
    learner = METHODS[request.param](conv)
    fit = trainer(2, precision="64-true")
    fit.fit(learner, patterns_for(learner))
    return learner, fit


@pytest.fixture
def learner(trained):
    return trained[0].eval()


def test_every_method_is_listed():
    others = fewshot.GaussianLearner, fewshot.MixedLogistic  # test_distributions.py holds these to the contract.
    classifying = {cls for cls in LEARNERS if issubclass(cls, fewshot.MetaLearner) and not issubclass(cls, others)}
    assert {type(make(conv)) for make in METHODS.values()} | set(TRANSDUCTIVE) == classifying


class Blobs(datamodules.EpisodicDataModule):
    """Classes differ in three coordinates, and six others hold louder noise, which a learner must learn to ignore."""

    def load(self, split):
        draws = datamodules.Draws(0, split, range(200))
        signal = draws.normal(1, 3) + 0.1 * draws.normal(20, 3)
        points = torch.from_numpy(np.concatenate([signal, 1.5 * draws.normal(20, 6)], 2)).float().flatten(0, 1)
        count = 24 if split == "train" and self.supervised_batch else 200
        return datamodules.ClassTasks(ArrayItems(points), {str(i): np.arange(20) + 20 * i for i in range(count)}, "")


@pytest.mark.parametrize("name", METHODS)
def test_it_learns_an_easy_task(name):
    learner = METHODS[name](lambda outputs: fewshot.MLP(9, outputs, hidden=[24]))
    sizes = {"ways": 3, "shots": 3, "queries": 6, "tasks_per_step": 2 if name == "logistic" else 8}
    data = Blobs(**sizes, test_episodes=60, supervised_batch=32 if learner.supervised else None)
    [before] = trainer().test(learner, data, verbose=False)
    trainer(LONGER.get(name, 60), limit_val_batches=0).fit(learner.train(), data)
    [after] = trainer().test(learner, data, verbose=False)
    # With labels shuffled per episode, joint training has nothing to learn; only its fine-tuning can show.
    assert after["test/accuracy"] > (0.45 if name == "joint" else max(0.6, before["test/accuracy"] + 0.1))


@pytest.mark.parametrize("training", [False, True])
def test_a_query_gives_the_same_output_alone_and_among_any_others(learner, training):
    x, y, queries, _ = double(Patterns().episode("test", 0))
    predict = learner.train(training).adapt(x, y)
    together, order = predict(queries), torch.randperm(len(queries))
    assert_close(torch.cat([predict(query[None]) for query in queries]), together)
    assert_close(predict(torch.cat([queries[order], 50 * torch.rand_like(queries)]))[:6], together[order])


def test_evaluation_changes_no_state_and_episode_order_does_not_matter(learner):
    before, data = copy.deepcopy(learner.state_dict()), Patterns()
    trainer(precision="64-true").test(learner, data, verbose=False)
    for i in reversed(range(7)):
        x, y, queries, labels = double(data.episode("test", i))
        with torch.inference_mode():
            loss = learner.eval().loss(learner.adapt(x.clone(), y.clone())(queries), labels)
        assert_close(learner.scores.values["loss"][i, -1], loss.clone())
    assert_close(learner.state_dict(), before, rtol=0, atol=0)


def test_a_checkpoint_reloads_to_the_same_outputs(trained, learner, tmp_path):
    learner.trainer = trained[1]
    trained[1].save_checkpoint(tmp_path / "a.ckpt")
    loaded = fewshot.load(tmp_path / "a.ckpt")
    x, y, queries, _ = double(Patterns().episode("test", 0))
    assert type(loaded) is type(learner)
    assert torch.equal(loaded.adapt(x, y)(queries), learner.adapt(x, y)(queries))


def test_batched_chunked_traced_and_looped_tasks_agree(trained):
    learner = trained[0].train()
    loader = patterns_for(learner).train_dataloader()
    first, second = loader[0], loader[1]
    for batch in (first, second):
        batch.drawn = double(batch.drawn)
    looped = MetaGradient(learner, learner.training_outcome, Plan(1))(second)
    assert sum(gradient.norm() for gradient in looped[0]) > 0
    if learner.plan == Plan(1):
        assert isinstance(learner, fewshot.Logistic) or learner.context, "this method should batch"
        return
    for plan in (Plan(5), Plan(2), Plan(5, "traced")):
        step = MetaGradient(learner, learner.training_outcome, plan)
        step(first)  # A trace must not hold on to the batch that it was made from.
        assert_close(step(second), looped)


def test_unequal_shots_work(learner):
    x, y, queries, _ = double(Patterns().episode("test", 0))
    logits = learner.adapt(x[1:], y[1:])(queries[:1])
    assert logits.shape == (1, 3) and logits.isfinite().all()


def test_other_ways_work_or_are_clearly_refused(learner):
    x, y, queries, _ = double(Patterns(ways=2).episode("test", 0))
    if isinstance(learner, fewshot.MAML | fewshot.InContext) and not getattr(
        getattr(learner, "task_head", None), "names", ()
    ):
        with pytest.raises(fewshot.InputError, match=r"3 outputs.*2-way"):
            learner.adapt(x, y)
    else:
        assert learner.adapt(x, y)(queries).shape == (4, 2)
    with pytest.raises(fewshot.InputError, match="from 0 to ways - 1"):
        learner.adapt(x, y + 1)


@pytest.mark.parametrize("name", METHODS)
def test_mixed_precision_with_clipping_and_accumulation_takes_the_step_of_float32(name):
    def step(precision, tasks, batches):
        torch.manual_seed(0)
        learner = METHODS[name](lambda n: fewshot.MLP(256, n, [8], "tanh"))
        learner.outer_loop = dataclasses.replace(learner.outer_loop, optimizer="sgd")
        loss, before, outputs = learner.loss, flat(learner.parameters()), set()
        learner.loss = lambda predictions, y: outputs.add(predictions.dtype) or loss(predictions, y)
        options = {"gradient_clip_val": 0.01, "accumulate_grad_batches": batches, "limit_val_batches": 0}
        trainer(1, precision=precision, **options).fit(learner, patterns_for(learner, tasks_per_step=tasks))
        assert torch.bfloat16 not in outputs
        return (flat(learner.parameters()) - before) / learner.lr

    found, expected = step("bf16-mixed", 2, 2), step("32-true", 4, 1)
    assert found.dtype == torch.float32 and found.norm() == pytest.approx(0.01, rel=0.02)
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.25, "coarser than float32, and no more"


def test_only_the_first_episodes_of_large_inputs_are_scored_at_every_step():
    data = datamodules.Subspace(features=300, test_episodes=130, queries=2)
    learner = fewshot.MAML(fewshot.MLP(300, 5, hidden=[8]), inner_steps=2, inner_lr=0.5)
    trainer().test(learner, data, verbose=False)
    losses = learner.scores.values["loss"]
    assert learner.scores.curve_episodes == 100 and losses[:100].isfinite().all() and losses[100:, :-1].isnan().all()
    x, y, queries, labels = data.episode("test", 129)
    assert_close(losses[129, -1].float(), learner.loss(learner.adapt(x, y)(queries), labels).detach())
