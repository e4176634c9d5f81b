"""Training and testing on episodes of varying shape, against a plain loop."""

import pytest
import torch
from torch.testing import assert_close

import fewshot
from fewshot.execution.batching import MetaGradient
from fewshot.interfaces.plan import Plan
from tests.helpers import METHODS, Patterns, conv, double, flat, meta_gradient, stored, trainer

VARYING = {"ways": (2, 3), "shots": (2, 3), "queries": 1, "tasks_per_step": 7}


@pytest.mark.parametrize("name", ["maml-any", "reptile-any", "protomaml", "protonet", "matching", "ridge", "feat"])
def test_grouped_and_traced_tasks_give_the_plain_loops_gradient_and_scores(name):
    learner, data = METHODS[name](conv).double(), Patterns(**VARYING)
    batch = data.train_dataloader()[0]
    for group in batch.groups:
        group.drawn = double(group.drawn)
    assert max(map(len, batch.groups)) > 1
    expected = sum(meta_gradient(learner, double(data.episode("train", i))) for i in range(7))
    for plan in (Plan(7), Plan(7, "traced"))[: 1 + (name == "protonet")]:
        assert_close(flat(MetaGradient(learner, learner.meta_loss, plan)(batch)[0]), expected)
    fit = trainer(1, precision="64-true")
    fit.fit(learner, data)
    fit.test(learner, data, verbose=False)
    [predictions] = fit.predict(learner, data)
    for i in range(7):
        x, y, queries, labels = double(data.episode("test", i))
        assert_close(predictions[i], learner.eval().adapt(x, y)(queries))
        assert_close(learner.scores.values["loss"][i, -1], learner.loss(predictions[i], labels))


@pytest.mark.parametrize("options", [{"ways": (2, 3)}, {"ways": (3, 4)}, {"sampling": "meta-dataset"}])
@pytest.mark.parametrize("name", ["maml", "incontext"])
def test_a_fixed_head_refuses_varying_ways(name, options):
    with pytest.raises(fewshot.InputError, match="3 outputs"):
        trainer(1).fit(METHODS[name](conv), Patterns(**options))


def test_few_shapes_are_traced_many_are_not_and_a_resumed_run_is_exact(cli, monkeypatch):
    monkeypatch.setattr("fewshot.execution.choice.SHORTEST_TRACED_RUN", 0.01)
    fit = "fit --preset subspace-protonet --model.schedule constant --data.val_episodes 3 --data.tasks_per_step 3"
    for run, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        cli(f"{fit} --data.ways [2,3] --run_dir {run} --trainer.max_steps {steps}")
    assert stored("whole")["fewshot"]["plan"]["mode"] == "traced"
    assert_close(stored("whole")["state_dict"], stored("parts")["state_dict"], rtol=0, atol=0)
    cli(f"{fit} --data.sampling meta-dataset --run_dir many --trainer.max_steps 2")
    assert stored("many")["fewshot"]["plan"]["mode"] == "eager"
    result = fewshot.evaluate("many", {"data.test_episodes": 3})
    assert (result["sampling"], result["ways"]) == ("meta-dataset", None)
    assert torch.tensor(result["per_episode"]["loss"]).isfinite().all()
