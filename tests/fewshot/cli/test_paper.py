"""From runs to a paper: stages, other heads, sweeps, and the table."""

import csv
import json
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from torch.testing import assert_close

import datamodules
import fewshot
from fewshot import InputError, presets
from fewshot.reports import grid, plots
from fewshot.reports.results import Result
from tests.helpers import stored

QUICK = "--trainer.limit_val_batches 0 --trainer.logger false"


def read_result(path):
    return Result.read(path).as_dict()


@pytest.fixture
def staged(monkeypatch):
    entry = {"pretrain": "subspace-protonet", "trainer": {"max_steps": 4}, "model": {"any_ways": True, "lr": 0.0}}
    short = presets._entries()["subspace-protonet"] | {"trainer": {"max_steps": 8}}
    entries = presets._entries() | {"subspace-maml": entry, "subspace-anil": entry, "subspace-protonet": short}
    monkeypatch.setattr(presets, "_entries", lambda: entries)


def network(run):
    return {name: x for name, x in stored(run)["state_dict"].items() if name.startswith("network.")}


def test_a_stage_is_fitted_once_shared_and_counted(cli, staged, capsys):
    cli(f"fit --preset subspace-maml {QUICK}")
    [stage] = Path("runs").glob("subspace-protonet-*")
    written = (stage / "checkpoints" / "last.ckpt").stat().st_mtime_ns
    cli(f"fit --preset subspace-anil --data.shots 3 {QUICK}")
    assert (stage / "checkpoints" / "last.ckpt").stat().st_mtime_ns == written
    assert "with its pre-training" in capsys.readouterr().out
    cli(f"fit --preset subspace-protonet --run_dir alone {QUICK}")
    for run in ("runs/subspace-maml", "runs/subspace-anil"):
        assert_close(network(run), network("alone"), rtol=0, atol=0)
        assert stored(run)["fewshot"]["pretraining"]["seconds"] == stored(stage)["fewshot"]["run"]["seconds"]
    cli(f"fit --preset subspace-maml --trainer.max_steps 5 {QUICK}")
    assert stored("runs/subspace-maml")["global_step"] == 5 and len(list(Path("runs").iterdir())) == 3


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ("--trainer.max_steps 1", 2),
        ("--trainer.max_steps 1 --pretrain_steps 3 --data.features 9 --model.network.hidden [7]", 3),
        ("--pretrain null", None),
        ("--model.network tests.helpers.Narrow", None),
        ("--model.network tests.helpers.Narrow --pretrain subspace-protonet", 8),
    ],
)
def test_a_stage_follows_the_runs_options(cli, staged, options, steps):
    cli(f"fit --preset subspace-maml --run_dir run {options} {QUICK}")
    assert (stored("run")["fewshot"]["pretraining"] or {}).get("steps") == steps
    stages = list(Path().glob("subspace-protonet-*"))
    assert len(stages) == (1 if steps else 0)
    if stages:
        assert_close(network("run"), network(stages[0]))


def test_a_trial_does_not_grow_into_the_presets_run_but_its_settings_can_drop_the_stage(cli, staged):
    for steps in (1, 2):
        cli(f"fit --preset subspace-maml --run_dir run --trainer.max_steps {steps} {QUICK}")
    with pytest.raises(InputError, match="pretrain_steps: 2 there, 8 here"):
        cli(f"fit --preset subspace-maml --run_dir run {QUICK}")
    for i, option in enumerate(("--pretrain null", "--init_from run")):
        cli(f"fit --config run/config.yaml --run_dir other{i} {option}")
        assert (stored(f"other{i}")["fewshot"]["pretraining"] or {}).get("method") != "ProtoNet"


def test_a_stage_of_a_stage_gets_the_options_and_resumes_by_the_runs_folder(cli, staged, monkeypatch):
    options = f"--pretrain subspace-anil --data.features 9 --data.noise 1.0 --model.any_ways true {QUICK}"
    with monkeypatch.context() as patch:
        patch.setattr("fewshot.runs.checkpointing.StopRequest.listen", lambda self, *_: self.received.add(15))
        assert cli(f"fit --preset subspace-maml --run_dir run {options}") == 75
    assert cli("fit --run_dir run") == 0
    [first], [_] = Path().glob("subspace-protonet-*"), Path().glob("subspace-anil-*")
    assert stored(first)["global_step"] == 8
    assert_close(network("run"), network(first))


def test_a_faulty_run_is_refused_before_its_stage(cli, staged, omniglot):
    with pytest.raises(InputError, match="strided is True there"):
        cli(f"fit --preset omniglot-boil --pretrain omniglot-joint --data.root {omniglot}")
    with pytest.raises(InputError, match="matches no weight"):
        cli("fit --preset subspace-maml --model.adapted [nothing]")
    assert not Path("runs").exists()


@pytest.mark.parametrize("method", ["maml", "protonet"])
def test_another_head_gets_the_runs_features_and_its_own_defaults(cli, method):
    cli(f"fit --preset subspace-{method} --run_dir run --trainer.max_steps 2 {QUICK}")
    cli("test --run_dir run --model fewshot.TIM --data.test_episodes 3 --data.ways 7 --output tim.json")
    result, body = read_result(Path("tim.json")), fewshot.load("run").network.body
    x, y, queries, labels = datamodules.Subspace(ways=7).episode("test", 2)
    expected = torch.nn.functional.cross_entropy(fewshot.TIM(body).adapt(x, y)(queries), labels).item()
    assert result["per_episode"]["loss"][2] == pytest.approx(expected, rel=1e-4)
    assert (result["method"], result["transductive"]) == ("TIM", True)
    changes = {"model": "fewshot.TIM", "data.test_episodes": 3, "data.ways": 7}
    assert fewshot.evaluate("run", changes)["per_episode"] == result["per_episode"]
    for other in ("BaselinePlusPlus", "ProtoMAML", "ANIL", "FOMAML"):
        result = fewshot.evaluate("run", {"model": f"fewshot.{other}", "data.test_episodes": 1})
        assert result["network_of"].lower() == method
        kept = (method, other) == ("maml", "FOMAML")
        assert bool(result["model"]["init_args"]["network"]["init_args"]["outputs"]) == kept
    with pytest.raises(InputError, match=r"only one of them has the weight.*--init_from"):
        cli("test --run_dir run --model fewshot.FEAT")


def test_a_sweep_embeds_each_image_once_and_fills_the_table(cli, photos, monkeypatch):
    fit = f"fit --preset folder-protonet --data.root {photos} --data.size 16 --data.queries 3 --data.test_episodes 20"
    cli(f"{fit} --run_dir run --trainer.max_steps 1 {QUICK}")
    embedded, embed = [], fewshot.EmbeddingLearner.embed
    monkeypatch.setattr(fewshot.EmbeddingLearner, "embed", lambda self, x: embedded.append(len(x)) or embed(self, x))
    monkeypatch.setattr("fewshot.cli.evaluate.evaluation_figures", lambda *_: {})
    cli("test --run_dir run --data.shots 1 --data.shots=4 --model fewshot.ProtoNet --model fewshot.PTMAP")
    assert sum(count for count in embedded if count > 4) <= 5 * 8  # The smaller calls are checks.
    alone = fewshot.evaluate("run", {"data.shots": 4})["per_episode"]["loss"]
    assert read_result(Path("run/results/test-shots=4.json"))["per_episode"]["loss"] == pytest.approx(alone, rel=1e-4)
    for _ in range(2):  # It knows its own outputs.
        cli("compare run --output table.md")
    header, _, inductive, proto, transductive, ptmap = Path("table.md").read_text().splitlines()[:6]
    assert header == f"| Method | {photos.name} 5-way 1-shot | {photos.name} 5-way 4-shot |"
    assert (inductive, transductive) == ("| *Inductive* |  |  |", "| *Transductive* |  |  |")
    assert proto.startswith("| ProtoNet | **") and ptmap.startswith("| PTMAP on ProtoNet | **")
    assert {path.name for path in Path().glob("table-shots.*")} == {"table-shots.png", "table-shots.pdf"}


@pytest.fixture
def made_up(cli):
    """Writes a result with the given accuracies."""
    cli(f"fit --preset subspace-maml --run_dir run --trainer.max_steps 1 {QUICK}")
    real = fewshot.evaluate("run", {"data.test_episodes": 2})

    def write(name, accuracies, setting, **changes):
        result = json.loads(json.dumps(real)) | changes
        result["training"]["settings"]["model.lr"] = result["model"]["init_args"]["lr"] = setting
        result |= {"episodes": len(accuracies), "per_episode": {"accuracy": [*accuracies], "loss": [*(1 - accuracies)]}}
        Path(name).write_bytes(Result.of(result).to_bytes())
        return name

    return write


def test_bold_marks_the_best_and_whatever_is_not_significantly_worse(cli, made_up):
    hardness, sign = np.random.default_rng(0).uniform(0.3, 0.9, 100), np.tile([1, -1], 50)
    words = [
        "Ours & co=" + made_up("a0.json", hardness + 0.02, 1),
        "Ours & co=" + made_up("a1.json", hardness + 0.0201, 1, seed=1),
        # Only paired differences show that this one is behind.
        "Steady=" + made_up("b.json", hardness + 0.01, 2),
        "Noisy=" + made_up("c.json", hardness + 0.01 + 0.08 * sign, 3),
        "Unlucky seed=" + made_up("d0.json", hardness + 0.03, 4),
        "Unlucky seed=" + made_up("d1.json", hardness - 0.02, 4, seed=1),
        "Steady=" + made_up("b=5.json", hardness, 2, shots=5),
    ]
    for suffix in ("csv", "tex", "tex"):
        assert fewshot.cli.run(["compare", *words, "--output", f"table.{suffix}"]) == 0
    rows = list(csv.DictReader(Path("table.csv").read_text().splitlines()))
    assert {(row["name"], row["task"][6], row["seeds"], row["best"]) for row in rows} == {
        ("Ours & co", "1", "2", "True"),
        ("Steady", "1", "1", "False"),
        ("Noisy", "1", "1", "True"),
        ("Unlucky seed", "1", "2", "True"),
        ("Steady", "5", "1", "True"),
    }
    latex = Path("table.tex").read_text()
    assert r"\multicolumn{2}{c}{Subspace}" in latex and r"Ours \& co & \textbf{" in latex and r"\bottomrule" in latex


def table_rows(cli, words):
    cli(f"compare {words} --output table.csv")
    return {row["name"]: row for row in csv.DictReader(Path("table.csv").read_text().splitlines())}


def test_a_short_test_or_an_unfinished_run_is_marked_and_changes_no_other_score(cli, made_up):
    scores = np.random.default_rng(0).uniform(0.3, 0.7, 200)
    alone = table_rows(cli, f"A={made_up('a.json', scores, 1)}")["A"]
    training = read_result(Path("a.json"))["training"] | {"finished": False}
    short, stopped = made_up("b.json", np.array([0.9, 0.8]), 2), made_up("c.json", scores + 0.1, 3, training=training)
    rows = table_rows(cli, f"A=a.json B={short} C={stopped}")
    assert [rows["A"][key] for key in ("accuracy", "ci95", "best")] == [alone["accuracy"], alone["ci95"], "True"]
    cli("compare A=a.json B=b.json C=c.json --output table.md")
    text = Path("table.md").read_text()
    assert "§ |" in text and "‡ |" in text and "only 2 episodes" in text and "unfinished, at step 1" in text
    assert "training noise is not included" in text and "SD of seeds" not in text
    half = scipy.stats.t.ppf(0.975, 199) * scipy.stats.sem(100 * scores)
    assert f"| **{100 * scores.mean():.1f} ± {half:.1f}** |" in text


def test_only_like_runs_under_one_name_are_seeds_and_others_say_what_differs(cli):
    fit = f"fit --preset subspace-maml --data.test_episodes 4 {QUICK} --run_dir"
    runs = {
        "a": "--trainer.max_steps 1",
        "b": "--trainer.max_steps 1 --seed_everything 1",
        "long": "--trainer.max_steps 2",
        "slim": "--trainer.max_steps 1 --model.network.hidden [3] --data.shots 2",
        "from_a": "--trainer.max_steps 1 --init_from a --seed_everything 2",
        "from_b": "--trainer.max_steps 1 --init_from b --seed_everything 3",
        "from_long": "--trainer.max_steps 1 --init_from long --seed_everything 4",
    }
    for name, options in runs.items():
        cli(f"{fit} {name} {options}"), cli(f"test --run_dir {name}")

    def seeds(words):
        return {name: int(row["seeds"]) for name, row in table_rows(cli, words).items()}

    assert seeds("a b long") == {"MAML (1 step)": 2, "MAML (2 steps)": 1}
    assert seeds("One=a Two=b") == {"One": 1, "Two": 1}
    assert len(seeds("a slim")) == 2 and "MAML (hidden=[3])" in seeds("a slim")
    found = table_rows(cli, "a from_a from_b from_long")
    assert sorted((row["pretrained"], row["seeds"]) for row in found.values()) == [
        ("False", "1"),
        ("True", "1"),
        ("True", "2"),
    ]
    before = read_result(Path("a/results/test.json"))["curve"]["accuracy"][0]
    assert float(found["MAML (from scratch)"]["before"]) == pytest.approx(before)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="TeX is not installed")
def test_the_latex_compiles_as_it_is(cli, made_up):
    scores = np.linspace(0.4, 0.6, 9)
    words = [
        f"50% of $x_1$ & \\input={made_up('a.json', scores, 1)}",
        made_up("b.json", scores[:2], 2, transductive=True),
    ]
    assert fewshot.cli.run(["compare", *words, "--output", "table.pdf"]) == 0
    assert Path("table.pdf").read_bytes().startswith(b"%PDF")


class MeanAndSpread(fewshot.Objective):
    def loss(self, predictions, targets):
        return torch.nn.functional.gaussian_nll_loss(predictions[:, :1], targets, predictions[:, 1:].exp())

    def metrics(self, predictions, targets):
        return {"mse": (predictions[:, :1] - targets).square().mean()}


def test_methods_with_different_objectives_are_compared_on_a_metric_that_they_share(cli):
    fit = f"fit --preset sinusoid-maml --trainer.max_steps 1 --data.test_episodes 4 {QUICK} --run_dir"
    cli(f"{fit} plain"), cli(f"{fit} spread --model.objective {__name__}.MeanAndSpread --model.network.outputs 2")
    cli("test --run_dir plain"), cli(f"test --run_dir spread --trust {__name__}")
    with pytest.raises(InputError, match="define 'loss' differently"):
        cli("compare plain spread")
    rows = table_rows(cli, "A=plain B=spread --metric mse")
    expected = (
        read_result(Path("plain/results/test.json"))["loss"],
        read_result(Path("spread/results/test.json"))["mse"],
    )
    assert [float(rows[name]["mse"]) for name in "AB"] == pytest.approx([x["mean"] for x in expected])


def test_each_data_set_has_columns_of_its_own(cli, made_up):
    def on(source, fingerprint, shots):
        data = {"name": "ImageFolder", "source": source, "fingerprint": fingerprint, "eval_seed": 0}
        return made_up(f"{fingerprint}{shots}.json", np.linspace(0.4, 0.6, 9), 1, data=data, shots=shots)

    cli(f"compare {on('cub/images', 'a', 1)} {on('cifar/images', 'b', 1)} {on('copy/birds', 'a', 5)} --output t.md")
    header = "| Method | cub/images 5-way 1-shot | cub/images 5-way 5-shot | cifar/images 5-way 1-shot |"
    assert Path("t.md").read_text().splitlines()[0] == header
    with pytest.raises(InputError, match="both are of cub/images"):
        cli(f"compare a1.json {on('cub/images', 'c', 5)}")


def test_twelve_long_names_neither_overlap_nor_leave_the_figure(made_up):
    random, results, names = np.random.default_rng(0), {}, {}
    for method, shots in np.ndindex(12, 2):
        path = made_up(f"{method}-{shots}.json", random.uniform(0.4, 0.9, 20), method, shots=1 + 4 * shots)
        results[path], names[path] = Result.read(Path(path)), f"_{method} a method with a very long name, at $1 " * 2
    cells = grid.cells_of(results, names, None)
    for figure in (plots.rankings(cells), plots.against_shots(cells), plots.against_steps(cells)):
        figure.draw_without_rendering()
        texts = [text for legend in figure.legends for text in legend.texts] or [
            text for axes in figure.axes for text in axes.get_yticklabels()
        ]
        assert len(texts) in (12, 24)
        texts += [text for axes in figure.axes for text in (axes.title, axes.xaxis.label) if text.get_text()]
        boxes = [text.get_window_extent() for text in texts]
        assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
        assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
