"""Every option acts or is refused, and a size past its limit is refused before it is tried."""

import contextlib
import inspect
import itertools
from pathlib import Path

import lightning
import pytest
import torch
import yaml

import fewshot
from fewshot import InputError, presets
from fewshot.recipes.building import flatten, with_defaults
from tests.fewshot.test_memory import peak_bytes
from tests.helpers import stored

pytestmark = pytest.mark.filterwarnings("ignore")

# Another value for each option that is not a plain number or flag.
OTHER = {
    "normalisation": "transductive",
    "optimizer": "sgd",
    "schedule": "halving",
    "sampling": "replace",
    "tail": "shared",
    "inner_optimizer": "adam",
    "distance": "euclidean",
    "activation": "tanh",
    "adapted": '["*.bias"]',
    "gradient_weights": "[1,0]",
    "hidden": "[3]",
    "warmup": 0.9,
    "keep_statistics": True,
    "amplitude": "[1,2]",
    "phase": "[1,2]",
    "frequency": "[1,2]",
    "inputs": "[1,2]",
    "split": "lake",
    "levels": "[0,99]",
    "objective": "multilabel",
    "channels": 1,
    "crop_size": 32,
    "halve_every": 1,
    "anneal": 0.9,
    "rotations": False,
    "inner_batch": 2,
    "eval_inner_batch": 2,
    "supervised_batch": 3,
    "train_ways": 2,
    "features": 1,
    "min_rows": 13,
    "weight_decay": 0.5,
    "label_smoothing": 0.5,
    "noise": 0.5,
    "dropout": 0.5,
    "head_std": 0.5,
    "classes": 70,
    "heads": 1,
}
# They say where or how a run executes, name a file's columns or its spelling, or show only in a longer run.
UNSEEN = {
    *("root", "download", "num_workers", "compile", "tasks_per_chunk", "input_shape", "outputs", "monitor"),
    *("label", "task", "target", "encoding", "decimal", "exact_labels", "log_alignment"),
}
FAMILIES = {
    "sinusoid-maml": "",
    "sinusoid-fomaml": "--model.inner_steps 2",
    "sinusoid-reptile": "--model.inner_steps 2",
    "sinusoid-mamlpp": "--trainer.max_steps 3",
    "sinusoid-lstm": "--model.inner_steps 2",
    "sinusoid-ridge": "",
    "sinusoid-incontext": "",
    "subspace-matching": "",
    "subspace-logistic": "",
    "omniglot-anil": "--data.root {omniglot} --model.network.filters 4 --pretrain null --model.any_ways false "
    "--data.train_ways 5 --data.train_queries 1 --model.normalisation support",
    "mini-imagenet-protonet": "--data.root {mini} --data.train_ways 3 --data.train_shots 1 "
    "--data.augment false --model.network.filters 2 --pretrain null --data.train_queries 1",
    "folder-simpleshot": "--data.root {photos} --data.size 32 --model.network.filters 4",
    "table-metasgd": "--data.root table.csv --data.task kind --data.target y",
}
# Each is without effect in its family, or is given a value that does not suit it. All the others must train.
REFUSED_IN_FIT = {
    "sinusoid-maml": "data.query_imbalance data.sampling data.supervised_batch data.train_ways data.ways "
    "model.adapt_norm model.any_ways model.halve_every model.head_scale "
    "model.keep_statistics model.normalisation model.objective model.sampling",
    "sinusoid-fomaml": "data.train_ways data.ways model.adapt_norm model.normalisation",
    "sinusoid-reptile": "data.train_ways data.ways model.adapt_norm model.normalisation",
    "sinusoid-mamlpp": "data.train_ways data.ways model.adapt_norm model.normalisation",
    "sinusoid-lstm": "data.train_ways data.ways model.adapt_norm model.normalisation",
    "sinusoid-ridge": "data.train_ways data.ways model.normalisation model.scale",
    "sinusoid-incontext": "data.train_ways data.ways model.features model.normalisation model.width",
    "subspace-matching": "data.features model.context_steps model.normalisation",
    "subspace-logistic": "model.normalisation",
    "omniglot-anil": "data.train_ways data.ways model.adapt_norm model.network.head_std",
    "mini-imagenet-protonet": "data.crop_shares data.crop_size",
    "folder-simpleshot": "data.levels data.train_ways data.ways",
    "table-metasgd": "data.categories data.day_first data.ignore data.keep data.sheet data.train_ways "
    "data.ways model.adapt_norm model.normalisation",
}
# All the others are for training alone, or would change a weight's shape.
ACTING_IN_TEST = {
    "sinusoid-maml": "data.amplitude data.eval_seed data.frequency data.inputs data.noise data.phase "
    "data.queries data.query_grid data.shots data.test_episodes model.adapted "
    "model.eval_inner_batch model.eval_inner_steps model.inner_batch model.inner_lr "
    "model.inner_steps model.network.activation",
    "sinusoid-incontext": "model.heads",
    "subspace-matching": "data.classes data.family data.rank data.spread data.ways model.distance model.temperature",
    "subspace-logistic": "data.ways",
    "omniglot-anil": "data.rotations model.network.norm_epsilon model.network.square_root "
    "model.network.strided model.normalisation",
    "mini-imagenet-protonet": "data.ways model.normalisation model.unit_length",
    "folder-simpleshot": "model.normalisation",
    "table-metasgd": "data.min_rows",
}


def first_seen(family):
    """Each class's options are swept in the first family that has the class, and inherited ones likewise."""

    def options_of(name):
        flat = flatten(with_defaults(presets.settings(name)))
        return {key for key in flat if key.startswith(("model.", "data.")) and key != "model.network"}

    earlier = list(itertools.takewhile(lambda name: name != family, FAMILIES))
    again = {
        "data.augment",
        "data.split_seed",
        "data.train_ways",
        "data.ways",
        "model.normalisation",
        "model.adapt_norm",
    }
    return sorted(options_of(family) - (set().union(*map(options_of, earlier)) - again))


def other_value(name, value):
    if name == "init":
        return "he"
    if name in OTHER and OTHER[name] != value and not (name == "hidden" and isinstance(value, int)):
        return OTHER[name]
    return not value if isinstance(value, bool) else value * 1.5 if isinstance(value, float) else (value or 1) + 1


@pytest.mark.parametrize("family", FAMILIES)
def test_each_option_of_a_method_a_network_or_a_source_acts_or_is_refused(
    family, overriding_cli, omniglot, mini_imagenet, photos, monkeypatch
):
    for module in ("fewshot.reports.figures", "fewshot.cli.evaluate"):
        monkeypatch.setattr(f"{module}.evaluation_figures", lambda *_: {})
    Path("table.csv").write_text("kind,x,y\n" + "".join(f"k{i % 15},{i % 15 + i / 999},{i % 7}\n" for i in range(190)))
    own = FAMILIES[family].format(omniglot=omniglot, mini=mini_imagenet, photos=photos)
    small = (
        "--trainer.max_steps 2 --data.tasks_per_step 1 --data.val_episodes 2 --data.test_episodes 2 --data.queries 1"
    )
    fit, runs = f"fit --preset {family} {small} {own} --trainer.logger false", itertools.count()

    def scores(run, extra=""):
        return fewshot.evaluate(run, extra or None)["per_episode"]

    def outcome(extra):
        overriding_cli(f"{fit} {extra} --run_dir {(run := str(next(runs)))}")
        validation = stored(run)["fewshot"]["run"]["validations"][-1]["loss"]
        return [x.tolist() for x in stored(run)["state_dict"].values()], validation, scores(run)

    usual, settings = outcome(""), flatten(yaml.safe_load(Path("0/config.yaml").read_text()))
    refused_in_fit, acting_in_test = [], []
    for option in first_seen(family):
        if (name := option.rpartition(".")[2]) in UNSEEN:
            continue
        value = other_value(name, settings[option])
        try:
            assert outcome(f"--{option} '{str(value).lower()}'") != usual, f"fit ignores --{option}"
        except InputError:
            refused_in_fit.append(option)
        with contextlib.suppress(InputError):
            assert scores("0", {option: yaml.safe_load(str(value))}) != usual[2], f"test ignores --{option}"
            acting_in_test.append(option)
    assert refused_in_fit == REFUSED_IN_FIT[family].split()
    assert acting_in_test == ACTING_IN_TEST.get(family, "").split()


SINE = "fit --preset sinusoid-maml --run_dir run --data.val_episodes 2 --data.test_episodes 2 --trainer.max_steps 2"
LIGHTNING = {
    "default_root_dir": "elsewhere",
    "gradient_clip_algorithm": "value",
    "model_registry": "name",
    "overfit_batches": 0.5,
    **dict.fromkeys(
        ("enable_checkpointing", "inference_mode", "use_distributed_sampler", "enable_autolog_hparams"), "false"
    ),
    **dict.fromkeys(("barebones", "sync_batchnorm", "fast_dev_run"), "true"),
}


USED_BY_A_RUN = """
    accelerator strategy devices num_nodes precision callbacks plugins profiler enable_progress_bar deterministic
    benchmark detect_anomaly max_steps max_time val_check_interval num_sanity_val_steps logger log_every_n_steps
    enable_model_summary accumulate_grad_batches gradient_clip_val
"""


def test_lightnings_other_options_are_refused_by_name(cli):
    everything = set(inspect.signature(lightning.Trainer).parameters)
    for name in sorted(everything - set(USED_BY_A_RUN.split())):
        with pytest.raises(InputError, match=f"--trainer.{name} would have no effect"):
            cli(f"{SINE} --trainer.gradient_clip_val null --trainer.{name} {LIGHTNING.get(name, 3)}")
    assert not Path("run").exists() and cli(SINE) == 0
    for name in ("max_steps", "gradient_clip_val", "limit_val_batches", "log_every_n_steps", "accumulate_grad_batches"):
        with pytest.raises(InputError, match=f"--trainer.{name} would have no effect"):
            cli(f"test --run_dir run --trainer.{name} 3")
    for option in (
        "model.lr 0.1",
        "model.compile true",
        "data.val_episodes 7",
        "data.train_shots 3",
        "seed_everything 1",
    ):
        with pytest.raises(InputError, match=f"--{option.split()[0]} would have no effect"):
            cli(f"test --run_dir run --{option}")
    assert not any(Path("run/results").iterdir())


@pytest.mark.parametrize(
    "words",
    [
        "--model.optimizer torch.optim.SGD --model.optimizer.momentum 0.5 --model.lr 0.01 "
        "--model.schedule torch.optim.lr_scheduler.StepLR --model.schedule.step_size 1",
        "--optimizer SGD --optimizer.init_args.momentum=0.5 --optimizer.lr 1e-2 "
        "--lr_scheduler StepLR --lr_scheduler.step_size 1",
        "--config outer.yaml",
    ],
)
def test_an_optimiser_and_a_scheduler_are_taken_by_class_path_and_resume(words, cli):
    Path("outer.yaml").write_text(
        "optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.01, momentum: 0.5}}\n"
        "model: {init_args: {schedule: {class_path: torch.optim.lr_scheduler.StepLR, init_args: {step_size: 1}}}}"
    )
    cli(f"{SINE} {words}")
    cli("fit --run_dir run --trainer.max_steps 3")
    [group] = stored("run")["optimizer_states"][0]["param_groups"]
    assert (group["lr"], group["momentum"]) == (pytest.approx(1e-5), 0.5) and cli("test --run_dir run") == 0


def test_a_network_may_be_a_factory_function_and_start_from_a_state_dict(cli, photos, monkeypatch, capsys):
    Path("own_networks.py").write_text(
        "from torch import nn\n\ndef small(width=4):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(768, width), nn.Linear(width, 5))"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    torch.save({"1.weight": torch.ones(3, 768), "fc.bias": torch.ones(2)}, "start.pt")
    fit = f"fit --data.root {photos} --data.size 16 --data.queries 1 --data.val_episodes 1 --data.test_episodes 2"
    fit, own = f"{fit} --trainer.max_steps 1", "--model.network own_networks.small --model.network.width 3"
    cli(f"{fit} --preset folder-maml --run_dir a {own} --init_from start.pt --model.lr 0")
    assert "Not used: fc.bias" in capsys.readouterr().out and cli("test --run_dir a --trust own_networks") == 0
    assert fewshot.load("a", trust=["own_networks"]).network[1].weight.unique().tolist() == [1]
    with pytest.raises(InputError, match="--trust own_networks"):
        cli("fit --run_dir a --trainer.max_steps 2")
    network = "--model.network torchvision.models.shufflenet_v2_x0_5 --model.network.num_classes 7"
    cli(f"{fit} --preset folder-protonet --run_dir b {network} --data.tasks_per_step 1")
    assert fewshot.load("b").network.fc.out_features == 7 and cli("test --run_dir b") == 0


@pytest.mark.parametrize(
    "words",
    [
        "sinusoid-maml --data.tasks_per_step 10000000",
        "sinusoid-maml --data.tasks_per_step 100000 --data.train_shots 10000",
        "sinusoid-maml --model.inner_steps 1000000",
        "sinusoid-maml --model.eval_inner_steps 1000000",
        "sinusoid-maml --data.test_episodes 1000000000",
        "sinusoid-maml --trainer.accumulate_grad_batches 100000000",
        "sinusoid-maml --data.num_workers 100000",
        "sinusoid-maml --model.network.hidden [100000,100000]",
        "sinusoid-maml --model.network.hidden [3000,3000] --model.inner_steps 2000",
        "sinusoid-lstm --model.network.hidden [3000,3000] --model.hidden 500",
        "sinusoid-incontext --model.layers 100000000",
        "sinusoid-incontext --model.width 1000000",
        "subspace-protonet --data.features 1000000000",
        "subspace-matching --data.shots 10000 --data.queries 10000",
        "folder-maml --data.size 1024 --data.root {photos}",
        "folder-protonet --model.network.filters 100000 --data.root {photos}",
    ],
)
def test_a_job_that_would_not_fit_in_4_gb_is_refused(words, cli, photos, monkeypatch):
    monkeypatch.setattr("datamodules.storage.memory._cgroup_limits", lambda: [4 * 10**9])
    with pytest.raises(InputError, match="limit"):
        cli(f"fit --run_dir run --preset {words.format(photos=photos)}")
    assert not Path("run").exists()


@pytest.mark.parametrize("method", ["ProtoNet", "MatchingNetwork", "Ridge", "Logistic", "InContext", "SimpleShot"])
def test_a_heads_memory_is_linear_in_its_answers(method):
    def peak(ways):
        """For each pair of a query and a class."""
        sizes = {"InContext": {"outputs": ways, "features": 8}, "SimpleShot": {"classes": 2, "features": 8}}
        learner = getattr(fewshot, method)(torch.nn.Identity(), **sizes.get(method, {}))
        x, y, queries = torch.randn(2 * ways, 8), torch.arange(ways).repeat(2), torch.randn(15 * ways, 8)
        with torch.no_grad():
            return peak_bytes(lambda: learner.adapt(x, y)(queries)) / (15 * ways**2)

    assert peak(200) < 1.2 * peak(20)


def test_an_option_in_a_file_or_given_twice_is_not_passed_over(cli):
    Path("own.yaml").write_text("preset: sinusoid-ridge")
    cli("fit --config own.yaml --run_dir run --trainer.max_steps 1 --trainer.limit_val_batches 0")
    assert type(fewshot.load("run")) is fewshot.Ridge
    for line, message in (
        (f"{SINE} --config own.yaml", "Name one preset"),
        (f"{SINE} --optimizer SGD --optimizer.lr 0.1 --model.lr 0.5", "set the same thing"),
        (f"{SINE} --lr 0.5", "Did you mean --model.lr"),
        ("test --run_dir run --check last", "Did you mean --checkpoint"),
        ("""test --run_dir run --config '{"checkpoint": "last"}' """, "on the command line"),
    ):
        with pytest.raises(InputError, match=message):
            cli(line)


def test_early_stopping_follows_validations_at_any_interval(overriding_cli):
    stopper = "--trainer.callbacks EarlyStopping --trainer.callbacks.min_delta 99 --trainer.callbacks.monitor"
    with pytest.raises(InputError, match="val/loss"):
        overriding_cli(f"{SINE} {stopper} val_loss")
    assert overriding_cli(f"{SINE} --trainer.max_steps 30 --trainer.val_check_interval 1 {stopper} val/loss") == 0
    assert stored("run")["global_step"] == 4


def test_a_preset_takes_bfloat16_where_the_processor_has_it_and_a_run_keeps_what_it_began_in(
    overriding_cli, omniglot, monkeypatch
):
    def precision(run, has_it, options=""):
        seen = []
        monkeypatch.setattr("fewshot.runs.sizing.cpu_has_bfloat16", lambda: has_it)
        monkeypatch.setattr(
            "fewshot.cli.progress.Announcer.on_fit_end", lambda _, trainer, __: seen.append(trainer.precision)
        )
        small = f"--data.root {omniglot} --data.train_ways 2 --model.network.filters 4 --trainer.limit_val_batches 0"
        overriding_cli(f"fit --preset omniglot-protonet --run_dir {run} {small} --trainer.max_steps 1 {options}")
        return seen[0]

    assert precision("a", True) == precision("a", False, "--trainer.max_steps 2") == "bf16-mixed"
    assert precision("b", False) == precision("b", True, "--trainer.max_steps 2") == "32-true"
    assert precision("c", True, "--trainer.precision 32-true") == "32-true"
