"""`fewshot.Classifier`: its head, its conventions, its inputs and its file."""

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.base import clone
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from fewshot import Classifier, InputError, Regressor
from fewshot.kernels.linear import OneDNNLinear
from fewshot.serving import tuning
from fewshot.serving.head import DiscriminantEnsemble, Head

DIGITS, NUMERALS = load_digits(return_X_y=True)


def drawn(shots, seed):
    random = np.random.default_rng(seed)
    classes = random.permutation(10)[: len(shots)]
    rows = [random.permutation(np.flatnonzero(label == NUMERALS)) for label in classes]
    support, queries = (
        np.concatenate(x) for x in ([r[:n] for r, n in zip(rows, shots, strict=True)], [r[-60:] for r in rows])
    )
    return DIGITS[support], NUMERALS[support], DIGITS[queries], NUMERALS[queries]


@pytest.mark.parametrize("shots", [[5] * 10, [1, 2, 5, 10, 20], [2, 20]], ids=str)
def test_the_head_matches_the_best_balanced_logistic_regression_and_is_calibrated(shots):
    ours, theirs, confidence = [], [], []
    for x, y, queries, truth in (drawn(shots, seed) for seed in range(8)):
        classifier = Classifier().fit(x, y)
        ours.append(classifier.score(queries, truth))
        confidence.append(classifier.predict_proba(queries).max(1).mean())
        fits = (LogisticRegression(C=C, class_weight="balanced").fit(x / 16, y) for C in (0.1, 10))
        theirs.append([balanced_accuracy_score(truth, fit.predict(queries / 16)) for fit in fits])
    assert np.mean(ours) >= np.mean(theirs, 0).max() - 0.005
    assert np.mean(confidence) == pytest.approx(np.mean(ours), abs=0.05)


def test_a_small_class_is_chosen_as_often_as_a_large_one():
    random, shares = torch.Generator().manual_seed(0), []
    for _ in range(30):
        means, y = torch.randn(2, 100, generator=random) / 3, torch.tensor([0] * 2 + [1] * 30)
        x, queries = (
            means[labels] + torch.randn(len(labels), 100, generator=random) for labels in (y, torch.arange(200) % 2)
        )
        shares.append(Head(x, y)(queries).argmax(1).float().mean())
    assert np.mean(shares) == pytest.approx(0.5, abs=0.08)


def test_held_out_outputs_are_those_of_a_head_that_never_saw_the_example():
    x, y = torch.randn(12, 40), torch.tensor([0] * 6 + [1] * 5 + [2])
    head = Head(x, y)
    assert sorted(head.held_out.rows.tolist()) == list(range(11))
    for row, logits in zip(*head.held_out, strict=True):
        rest = torch.arange(12) != row
        assert logits == pytest.approx(
            DiscriminantEnsemble(x[rest], y[rest])(x[row, None])[0] @ head.calibration.weights, abs=0.02
        )


def test_reject_turns_away_the_stated_share_of_members_and_most_strangers():
    order = np.random.default_rng(0).permutation(len(DIGITS))
    x, y = DIGITS[order], NUMERALS[order].astype(str)
    known = y < "5"
    classifier = Classifier(reject=0.1).fit(x[known][:400], y[known][:400])
    assert (classifier.predict(x[known][400:]) == "").mean() == pytest.approx(0.1, abs=0.04)
    assert (classifier.predict(x[~known]) == "").mean() > 0.9
    with pytest.raises(InputError, match="two examples"):
        Classifier(reject=0.1).fit([[0], [1]], ["a", "b"])


@pytest.mark.filterwarnings("ignore")
def test_it_passes_scikit_learns_own_checks():
    failed = [
        (x["check_name"], x["exception"])
        for estimator in (Classifier(), Regressor())
        for x in check_estimator(estimator, on_fail=None)
        if x["status"] == "failed"
    ]
    assert not failed
    assert cross_val_score(clone(Classifier()), *load_wine(return_X_y=True)).mean() > 0.95


def test_constant_columns_copies_and_numbered_strangers():
    x, y = load_wine(return_X_y=True)
    padded = Classifier().fit(np.c_[x[::2], np.full(89, 0.1)], y[::2])
    assert padded.score(np.c_[x[1::2], np.full(89, 0.2)], y[1::2]) > 0.9
    assert Classifier(reject=0.1).fit(x, y).predict(100 * x[:1]).tolist() == [-1]
    with pytest.warns(UserWarning, match="counted once"):
        twice = Classifier().fit(np.random.default_rng(0).normal(size=(40, 5)).repeat(2, 0), np.arange(80) // 40)
    assert twice.held_out_accuracy_ < 0.75


def test_a_whole_frame_or_a_single_image_is_not_taken_for_a_list(tiny_bert, tiny_timm):
    frame, images = pd.DataFrame({"text": ["w1", "w2"], "label": [0, 1]}), torch.rand(2, 9, 9, 3).numpy()
    for classifier, inputs, wrong in ((Classifier(tiny_bert), frame.text, frame), (Classifier(), images, images[0])):
        with pytest.raises(InputError, match="Expected a list"):
            classifier.fit(inputs, frame.label).predict(wrong)
    with pytest.raises(InputError, match="more like a series"):
        Classifier().fit(np.zeros((8, 50, 6)), [0, 1] * 4)


def test_paths_images_and_arrays_give_timms_own_features(photos, tiny_timm, tmp_path):
    paths = sorted(photos.glob("class0[01]/[01].png"))
    images = [Image.open(path).resize((90, 60)) for path in paths]
    for i, image in enumerate(images):
        image.save(tmp_path / f"{i}.png")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(tiny_timm))
    expected = F.normalize(tiny_timm(torch.stack(list(map(transform, images))))).detach()
    names, arrays = pd.Series([str(tmp_path / f"{i}.png") for i in range(4)], [9, 8, 7, 6]), np.stack(images)
    for inputs in (names, names.to_frame(), images, arrays, torch.from_numpy(arrays).permute(0, 3, 1, 2) / 255):
        fitted = Classifier("test_resnet").fit(inputs, [0, 0, 1, 1])
        assert fitted.fitted_.x == pytest.approx(expected, abs=1e-5)
        assert fitted.familiarity(inputs) == pytest.approx(1, abs=1e-5)


def sentences(count, seed):
    """One word gives the class, among others that say nothing."""
    random, y = np.random.default_rng(seed), np.arange(count) % 3
    words = random.integers(3, 100, (count, 12))
    words[:, 0] = y
    return [" ".join(f"w{i}" for i in random.permutation(row)) for row in words], y


def test_tuning_is_kept_where_it_helps_is_undone_where_it_harms_and_is_saved(tiny_bert, tmp_path, monkeypatch):
    (x, y), (queries, truth) = sentences(240, 0), sentences(150, 1)
    frozen = Classifier(tiny_bert).fit(x, y)
    monkeypatch.setitem(
        tuning.RECIPES, "text", tuning.RECIPES["text"]._replace(share=1.0, lr=0.005, epochs=40, scale=5.0)
    )
    tuned = Classifier(tiny_bert, tune=True).fit(x, y)
    assert tuned.fitted_.verdict.kept and tuned.score(queries, truth) > frozen.score(queries, truth) + 0.05
    tuned.save(tmp_path / "tuned")
    assert Classifier.load(tmp_path / "tuned").predict_proba(queries) == pytest.approx(
        tuned.predict_proba(queries), abs=1e-5
    )
    monkeypatch.setitem(tuning.RECIPES, "text", tuning.RECIPES["text"]._replace(lr=30.0, epochs=1))
    harmed = Classifier(tiny_bert, tune=True).fit(x, y)
    assert not harmed.fitted_.verdict.kept
    assert harmed.predict_proba(queries) == pytest.approx(frozen.predict_proba(queries))


def test_a_damaged_file_or_a_changed_backbone_is_refused(photos, tiny_timm, tmp_path):
    path = tmp_path / "saved"
    Classifier().fit(sorted(photos.glob("class0[01]/0.png")), [3, 5]).save(path)
    assert Classifier.load(path).predict([photos / "class01/0.png"]).tolist() == [5]
    next(tiny_timm.parameters()).data *= 2
    with pytest.raises(InputError, match="other weights"):
        Classifier.load(path)
    path.write_bytes(bytes(byte ^ (i == 1000) for i, byte in enumerate(path.read_bytes())))
    with pytest.raises(InputError, match="damaged"):
        Classifier.load(path)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_linear_layers_on_onednn_give_torchs_values_and_gradients():
    layer, x = torch.nn.Linear(5, 3), torch.randn(2, 4, 5, requires_grad=True)
    with OneDNNLinear():
        fast = layer(x)
    assert "_Linear" in type(fast.grad_fn).__name__
    ours, theirs = ([y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])] for y in (fast, layer(x)))
    torch.testing.assert_close(ours, theirs)
