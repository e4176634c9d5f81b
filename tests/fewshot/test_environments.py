"""People's own Gymnasium environments."""

import importlib
import random
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import fewshot
from datamodules import FromGymnasium, InputError
from fewshot.rl.per_task import PerTask
from tests.helpers import flat, trainer

SMALL = {"horizon": 4, "rollouts": 3, "tasks_per_step": 2, "val_episodes": 3, "test_episodes": 3}


class Lever(gymnasium.Env):
    """Pays for the action that suits its task, and ends at random. It counts how many are open."""

    open = made = 0
    licences = np.inf
    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)

    def __init__(self, generator, scale=1.0):
        if type(self).open >= self.licences:
            raise RuntimeError("no licence is free")
        type(self).open, type(self).made = type(self).open + 1, type(self).made + 1
        self.good, self.scale = generator.integers(2), scale

    def reset(self, *, seed=None, options=None):
        self.chance = np.random.RandomState(seed)
        return self.look(), {}

    def look(self):
        return np.float32(self.chance.normal(size=1))

    def step(self, action):
        assert action in self.action_space and np.asarray(action).dtype == self.action_space.dtype
        reward = self.scale * (np.ravel(action)[:1] == self.good) * (1 + self.chance.rand())
        return self.look(), reward, np.array([self.chance.rand() < 0.2]), False, {}

    def close(self):
        type(self).open -= 1


def lever(**attributes):
    return type("Own", (Lever,), {"open": 0, "made": 0} | attributes)


def trained(make, method=fewshot.PolicyMAML, network=fewshot.Policy, steps=2, **options):
    torch.manual_seed(0)
    data = FromGymnasium(make, **SMALL | options)
    trainer(steps).fit(learner := method(network(*data.dimensions()), lr=0.01), data)
    return learner


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-0.1, 0.1, (2,), np.float64),
        spaces.Box(-0.3, 0.7, (), np.float16),
        spaces.Box(-3, 4, (2, 1), np.int16),
        spaces.Box(0, np.inf, (1,)),
        spaces.Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (1,)),
        spaces.Discrete(3, start=-1),
    ],
    ids=str,
)
def test_every_action_is_a_member_of_its_space(space):
    kind = lever(action_space=space)
    policy = trained(kind).adapt(kind(np.random.default_rng(0)), horizon=4)
    actions = [policy([0.0], np.array([1.0])) for _ in range(200)]
    assert all(action in space for action in actions) and np.abs(actions).max() < 100


def test_whole_number_actions_are_rounded():
    learner = fewshot.PolicyMAML(fewshot.Policy(1, 1, False, hidden=[]), inner_lr=0)
    learner.network.layers[0].bias.data.fill_(-0.55)  # Which is −2.75, between bounds of ±5.
    policy = learner.adapt(lever(action_space=spaces.Box(-5, 5, (1,), np.int64))(np.random.default_rng(0)), horizon=1)
    assert policy([0.0], greedy=True).tolist() == [-3]


@pytest.mark.parametrize("licences", [1, 2, 4])
def test_a_simulator_with_few_licences_trains_to_the_same_weights_and_all_are_given_back(licences):
    few, many = lever(licences=licences), lever()
    assert_close(flat(trained(few).parameters()), flat(trained(many).parameters()))
    assert few.open == many.open == 0 and few.made < many.made
    trained(few, fewshot.RL2, fewshot.Recurrent).adapt(lambda: few(np.random.default_rng(0)), horizon=4)
    assert few.open == 0


def test_adapting_plays_the_environment_itself_and_leaves_it_open():
    kind, paid = lever(), []
    env = gymnasium.wrappers.TransformReward(kind(np.random.default_rng(0)), lambda x: paid.append(env) or x)
    fewshot.PolicyMAML(fewshot.Policy(1, 2, True)).adapt(env, rollouts=5, horizon=1)
    assert len(paid) == 10 and (kind.made, kind.open) == (1, 1)


@pytest.mark.parametrize(
    ("draw", "named"),
    [
        (np.random.rand, "np.random"),
        (random.random, "`random`"),
        (lambda: torch.rand(1).item(), "torch"),
        (lambda: np.random.default_rng().random(), "first observation differs"),
    ],
)
def test_randomness_that_the_seed_does_not_control_is_named_before_training(draw, named):
    kind = lever(look=lambda self: np.float32([draw()]))
    with pytest.raises(InputError, match=named):
        trained(kind)
    assert kind.open == 0 and trained(kind, repeatable=False).global_step == 2


@pytest.mark.parametrize("scale", [1e-20, 1e20])
@pytest.mark.parametrize("parts", [(fewshot.PolicyMAML, fewshot.Policy), (fewshot.RL2, fewshot.Recurrent)])
def test_rewards_of_any_scale_give_the_same_learning(parts, scale):
    plain, scaled = (trained(lambda g, x=x: Lever(g, x), *parts) for x in (1.0, scale))
    assert_close(flat(scaled.parameters()), flat(plain.parameters()), atol=1e-3, rtol=0)


class Lamp(gymnasium.Env):
    """Pays for naming the half of the picture that is lit."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space, action_space = spaces.Box(0, 255, (16, 20, 3), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def look(self):
        self.side, self.picture = self.np_random.integers(2), np.zeros((16, 20, 3), np.uint8)
        self.picture[:, 10 * self.side : 10 * self.side + 10] = 255
        return self.picture

    def step(self, action):
        reward = float(action == self.side)
        return self.look(), reward, False, False, {}

    def render(self):
        return self.picture


class Lamps(FromGymnasium):
    def __init__(self, **kwargs):
        super().__init__(lambda _: Lamp(), **kwargs)


def test_a_convolutional_policy_learns_from_pictures_and_its_rollouts_are_filmed(cli):
    data = f"--data {__name__}.Lamps --data.horizon 6 --data.rollouts 4 --data.epochs 1 --data.tasks_per_step 2"
    cli(
        f"fit --preset cartpole-maml {data} --model.inner_lr 0.01 --data.val_episodes 2 "
        "--trainer.max_steps 25 --run_dir run"
    )
    cli(f"test --run_dir run --data.test_episodes 4 --trust {__name__}")
    assert fewshot.evaluate("run", {"data.test_episodes": 4}, trust=[__name__])["return"]["mean"] > 5
    assert Image.open("run/results/test-test_episodes=4-rollout.gif").n_frames > 1
    assert EventAccumulator("run/tensorboard").Reload().Images("val/rollout")[0].encoded_image_string[:3] == b"GIF"


def test_each_task_has_its_own_filters():
    networks, x = [fewshot.Policy((2, 50, 9), 3, True) for _ in range(2)], torch.rand(2, 5, 900)
    weights = {
        name: torch.stack([n.get_parameter(name) for n in networks]) for name, _ in networks[0].named_parameters()
    }
    for network, rows, found in zip(networks, x, PerTask(networks[0], weights)(x), strict=True):
        maps = rows.view(5, 2, 50, 9)
        for layer in network.frames.convolutions:
            maps = layer(maps).relu()
        first, second, last = network.layers
        assert_close(found, last(second(first(maps.flatten(1)).relu()).relu()))


def test_an_edit_to_the_environments_code_is_another_test_protocol(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for i, edit in enumerate(["10**6", "10**6  # A comment.", "10**7"]):
        body = f"    def far_on(self):\n        return {edit}\n"
        Path(tmp_path, f"edited{i}.py").write_text(f"from {__name__} import Lever\nclass Own(Lever):\n{body}")
        importlib.invalidate_caches()
        data = FromGymnasium(importlib.import_module(f"edited{i}").Own, horizon=3)
        found.append((data.tasks("train").fingerprint, data.tasks("test").fingerprint))
    assert found[0] == found[1] and found[0][0] == found[2][0] and found[0][1] != found[2][1]
