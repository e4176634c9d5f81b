"""What a researcher can change of a method, each against a derivation or a plain loop."""

import copy

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close

import datamodules
import fewshot
from fewshot import InputError
from fewshot.cli.progress import Announcer
from fewshot.recipes.ownership import untraceable_parts
from fewshot.reports.figures import evaluation_figures
from tests.helpers import assert_matches_finite_differences, double, flat, meta_gradient, trainer

pytestmark = pytest.mark.filterwarnings("ignore")


def smooth(inputs=1):
    return fewshot.MLP(inputs, 1, hidden=[6], activation="tanh")


def sines(**options):
    return datamodules.Sinusoid(**{"tasks_per_step": 3, "val_episodes": 4, "test_episodes": 6} | options)


def sine():
    return double(sines().episode("train", 0))


class Proximal(fewshot.MAML):
    def inner_loss(self, predict, support_x, support_y, weights):
        distance = sum((weights[name] - start).square().sum() for name, start in self.initial_weights().items())
        return super().inner_loss(predict, support_x, support_y, weights) + 2 * distance


class LearnedLoss(fewshot.MAML):
    def __init__(self, network, **kwargs):
        super().__init__(network, **kwargs)
        self.critic = nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1))

    def inner_loss(self, predict, support_x, support_y, weights):
        return self.critic(predict(support_x) - support_y).square().mean()


class Unlabelled(fewshot.MAML):
    def inner_loss(self, predict, support_x, support_y, weights):
        return predict(support_x).square().mean()


class Physics(fewshot.MAML):
    """The residual of f′ = f."""

    def inner_loss(self, predict, support_x, support_y, weights):
        slope = torch.func.grad(lambda x: predict(x).sum())(support_x)
        return (slope - predict(support_x)).square().mean()


class WithContext(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("context", torch.zeros(2))
        self.layers = smooth(3)

    def forward(self, x):
        return self.layers(torch.cat([x, self.context.expand(len(x), -1)], dim=1))


EXTENDED = {
    "proximal": lambda: Proximal(smooth(), inner_steps=3, inner_lr=0.05),
    "learned loss": lambda: LearnedLoss(smooth(), inner_steps=7, inner_lr=0.1),
    "unlabelled": lambda: Unlabelled(smooth(), inner_steps=2),
    "physics": lambda: Physics(smooth(), inner_steps=2),
    "cavia": lambda: fewshot.MAML(WithContext(), adapted=["context"], inner_lr=0.5, inner_steps=2),
}


@pytest.mark.parametrize("name", EXTENDED)
def test_an_extension_has_the_right_meta_gradient_and_trains_batched_as_in_a_loop(name):
    assert_matches_finite_differences(learner := EXTENDED[name]().double(), sine())
    looped = copy.deepcopy(learner)
    looped.tasks_per_chunk, before = 1, flat(learner.parameters())
    for each in (learner, looped):
        trainer(2, precision="64-true").fit(each, sines())
    assert learner.plan.tasks_per_chunk > 1 and (flat(learner.parameters()) != before).all()
    assert_close(flat(learner.parameters()), flat(looped.parameters()))


def test_a_proximal_inner_loss_takes_the_steps_of_a_plain_loop():
    learner, (x, y, *_) = EXTENDED["proximal"]().double(), sine()
    network = copy.deepcopy(learner.network)
    optimiser = torch.optim.SGD(network.parameters(), 0.05)
    for _ in range(3):
        optimiser.zero_grad()
        pairs = zip(network.parameters(), learner.network.parameters(), strict=True)
        ((network(x) - y).square().mean() + 2 * sum((a - b.detach()).square().sum() for a, b in pairs)).backward()
        optimiser.step()
    assert_close(learner.adapt(x, y).weights, dict(network.named_parameters()))


def test_only_a_loss_that_needs_no_labels_adapts_without_them():
    learner, (x, y, queries, _) = EXTENDED["unlabelled"]().double(), sine()
    assert_close(learner.adapt(x)(queries), learner.adapt(x, y)(queries))
    assert not torch.allclose(learner.adapt(x)(queries), learner.network(queries))
    with pytest.raises(InputError, match="override `inner_loss`"):
        fewshot.MAML(learner.network).adapt(x)


def test_a_context_adapts_and_is_never_meta_learned():
    trainer(3).fit(learner := EXTENDED["cavia"](), sines())
    weights = learner.adapt(*sines().episode("val", 0)[:2]).weights
    assert not learner.network.context.any() and weights.pop("context").all()
    assert_close(weights, dict(learner.network.named_parameters()))


@pytest.mark.parametrize(
    "method", ["MAML", "FOMAML", "Reptile", "MetaSGD", "MAMLPlusPlus", "MetaCurvature", "ImplicitMAML", "BOIL"]
)
def test_a_gradient_methods_predictor_is_the_network_at_its_weights(method):
    learner, (x, y, queries, _) = getattr(fewshot, method)(smooth()).double().eval(), sine()
    predict = learner.adapt(x, y)
    assert_close(torch.func.functional_call(learner.network, predict.weights, queries), predict(queries))
    assert not torch.equal(flat(predict.weights.values()), flat(learner.network.parameters()))


class Kernel(fewshot.MetaLearner):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.sharpness = nn.Parameter(torch.ones(()))

    def adapt(self, support_x, support_y):
        return lambda x: (-self.sharpness * (x - support_x.T).square()).softmax(1) @ support_y


def test_a_method_needs_no_network():
    trainer(3).fit(learner := Kernel(), sines())
    assert learner.sharpness != 1


class Forgetful(fewshot.MAML):
    def gradients(self, weights, x, y, step=0):
        gradients, loss = super().gradients(weights, x, y, step)
        return {name: g.detach() for name, g in gradients.items()}, loss


class DetachedUpdate(fewshot.MAML):
    def update(self, weights, gradients, step):
        return {name: weights[name] - self.inner_lr * g.detach() for name, g in gradients.items()}


class DetachedCritic(LearnedLoss):
    def inner_loss(self, predict, support_x, support_y, weights):
        scale = self.critic(support_y).exp().detach()
        return (scale * (predict(support_x) - support_y).square()).mean()


class WithConstants(DetachedUpdate):
    def inner_loss(self, predict, support_x, support_y, weights):
        penalty = predict(torch.linspace(-1, 1, 4)[:, None]).square().mean()
        return super().inner_loss(predict, support_x, support_y, weights) + penalty


def test_a_hooks_own_constants_do_not_switch_the_check_off():
    with pytest.raises(InputError, match="exact_gradient = False"):
        trainer(1).fit(WithConstants(smooth()), sines())
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("inner_loss", "message"),
    [
        (lambda self, predict, x, y, _: (predict(x).detach() - y).square().mean(), "change nothing"),
        (lambda self, predict, x, y, _: self.critic(self.network(x) - y).square().mean(), "change nothing"),
        (lambda self, predict, x, y, _: (predict(x) - y).square(), "one number"),
    ],
)
def test_an_inner_loss_that_cannot_be_descended_is_refused(inner_loss, message):
    with pytest.raises(InputError, match=message):
        trainer(1).fit(type("Mine", (LearnedLoss,), {"inner_loss": inner_loss})(smooth()), sines())


def test_a_learned_loss_may_start_at_zero():
    learner = LearnedLoss(smooth())
    learner.inner_loss = lambda predict, x, y, _: learner.critic(predict(x) - y).mean()
    nn.init.zeros_(learner.critic[2].weight)
    trainer(1).fit(learner, sines())
    assert learner.critic[2].weight.any()


@pytest.mark.parametrize("base", [fewshot.FOMAML, fewshot.Reptile])
def test_a_first_order_method_refuses_what_it_could_never_train(base):
    learner = type("Mine", (base,), {"inner_loss": LearnedLoss.inner_loss})(smooth())
    learner.critic = nn.Linear(1, 1)
    with pytest.raises(InputError, match="weight would never be trained"):
        trainer(1).fit(learner, sines())
    with pytest.raises(InputError, match="no parameter is among them"):
        trainer(1).fit(fewshot.Reptile(WithContext(), adapted=["context"]), sines())


class OwnHead(fewshot.MAML):
    def __init__(self, network, **kwargs):
        super().__init__(network, any_ways=True, head_scale=0.3, inner_lr=0.1, **kwargs)
        self.scale = nn.Parameter(torch.tensor(1.5))

    def first_head(self, support_x, support_y):
        return fewshot.class_means(self.conditioned(support_x).support_output, support_y)

    def under_head(self, body, weight):
        return super().under_head(body, self.scale * weight)


def test_a_head_of_the_users_moves_the_body_at_once_and_may_have_parameters():
    network = fewshot.MLP(40, hidden=[5], activation="tanh")
    episode = double(datamodules.Subspace(queries=2).episode("val", 0))
    weights = OwnHead(network).double().adapt(*episode[:2]).weights
    assert all((weights[name] != weight).any() for name, weight in network.named_parameters())
    assert_matches_finite_differences(OwnHead(network, inner_steps=9).double(), episode)


@pytest.mark.parametrize("method", [Forgetful, DetachedUpdate, DetachedCritic])
def test_a_lost_gradient_in_any_hook_stops_the_first_step_unless_it_is_declared(method):
    with pytest.raises(InputError, match="exact_gradient = False"):
        trainer(1).fit(method(smooth()), sines())
    declared = type("Declared", (method,), {"exact_gradient": False})(smooth()).double()
    (fitting := trainer(1, precision="64-true")).fit(declared, sines())
    assert fitting.global_step == 1 and meta_gradient(declared, sine()).any()


class Calibrated(fewshot.ProtoNet):
    def statistics(self, predictions, targets):
        confidence, predicted = predictions.softmax(1).max(1)
        return {"gap": (confidence - (predicted == targets).to(confidence)).sum(), "count": len(targets)}

    def pooled_metrics(self, totals):
        return {"bias": totals["gap"].abs() / totals["count"]}


def test_a_pooled_metric_is_of_all_the_episodes_together():
    learner, data = Calibrated(fewshot.MLP(40), temperature=0.05).eval(), datamodules.Subspace(test_episodes=9)
    [logged] = trainer().test(learner, data, verbose=False)
    gaps = []
    for x, y, queries, targets in (data.episode("test", i) for i in range(9)):
        confidence, predicted = learner.adapt(x, y)(queries).softmax(1).max(1)
        gaps.append((confidence - (predicted == targets).float()).mean().item())
    assert logged["test/bias"] == pytest.approx(abs(np.mean(gaps)), abs=1e-5)
    without_one = np.abs(sum(gaps) - np.array(gaps)) / 8
    jackknife = np.sqrt(8 * without_one.var())
    assert learner.scores.summary()["scores"]["bias"]["ci95"] == pytest.approx(2.306004 * jackknife, rel=1e-3)


def test_a_method_an_objective_and_a_source_each_add_a_figure():
    def drawing(name, base):
        def figures(self, episode, predict):
            (figure := Figure()).subplots().plot(predict(episode.query_x))
            return {name: figure}

        return type(name, (base,), {"figures": figures})

    learner = drawing("method", fewshot.MAML)(smooth(), objective=drawing("objective", fewshot.Regression)()).eval()
    data = drawing("source", datamodules.Sinusoid)()
    figures, (x, y, queries, _) = evaluation_figures(learner, data, "val"), data.episode("val", 0)
    for name in ("method", "objective", "source"):
        assert_close(figures[name].axes[0].lines[0].get_ydata(), learner.adapt(x, y)(queries).detach().numpy()[:, 0])


def test_tensorboard_shows_each_layers_movement_and_the_meta_gradients_norm(tmp_path):
    learner, data = fewshot.BOIL(smooth(), inner_lr=0.1, lr=0.0), sines(tasks_per_step=1)
    logger = TensorBoardLogger(tmp_path, "", "")
    trainer(1, logger=logger, callbacks=[fewshot.Dashboard()], val_check_interval=1, log_every_n_steps=1).fit(
        learner, data
    )
    events = EventAccumulator(str(tmp_path)).Reload()
    scalars = {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    x, y, *_ = data.episode("val", 0)
    body = {name: w for name, w in learner.network.named_parameters() if not name.startswith("head.")}
    step = 0.1 * flat(torch.autograd.grad((learner.network(x) - y).square().mean(), list(body.values()))).norm()
    assert scalars["movement/head"] == 0
    assert scalars[f"movement/{min(body).rpartition('.')[0]}"] == pytest.approx(step.item(), rel=1e-4)
    norm = meta_gradient(learner.train(), data.episode("train", 0)).norm().item()
    assert scalars["train/gradient_norm"] == pytest.approx(norm, rel=1e-4)


class Plain(fewshot.MAML):
    pass


class Declared(Proximal):
    traceable = True


@pytest.mark.parametrize(
    ("method", "parts"), [(Plain, []), (Proximal, ["Proximal"]), (Declared, ["Proximal"]), (Kernel, ["Kernel"])]
)
def test_only_a_class_with_code_of_its_own_must_declare_that_it_can_be_traced(method, parts):
    assert untraceable_parts(method(network=smooth())) == parts


@pytest.mark.parametrize("traceable", [False, True])
def test_a_declared_class_is_traced_and_the_plan_says_when_another_could_be(traceable, monkeypatch, capsys):
    monkeypatch.setattr("fewshot.execution.choice.SHORTEST_TRACED_RUN", 1)
    monkeypatch.setattr("fewshot.cli.progress._REPAYS_A_TRACE", 1)
    monkeypatch.setattr("fewshot.execution.choice.propose_mode", lambda *_, **__: "traced")
    method = type("Mine", (fewshot.MAML,), {"inner_loss": Unlabelled.inner_loss, "traceable": traceable})
    trainer(2, callbacks=[Announcer()]).fit(learner := method(smooth()), sines())
    assert learner.plan.mode == ("traced" if traceable else "eager")
    assert ("decision in: Mine" in capsys.readouterr().out) != traceable


def test_a_backbone_declares_its_head_and_whether_it_is_pretrained():
    network = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    network(torch.randn(8, 1))  # One pass alone would be taken for the sizing of a head.
    network.head_name, network.pretrained = "2", True
    learner = fewshot.BOIL(network)
    assert list(learner.adapting_weights()) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert learner.kept.layers == [network[1]]
    network.pretrained = False
    assert not fewshot.BOIL(network).kept.layers
