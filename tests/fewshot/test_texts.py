"""Texts of any length and language, under a backbone that is known by its weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
from sentence_transformers import SentenceTransformer

from datamodules import Text
from datamodules.storage.hub import DEFAULT_TEXT_BACKBONE, MULTILINGUAL_BACKBONE
from fewshot import Classifier, InputError
from tests.helpers import require_model


def words(random, count, low=20, high=100):
    return " ".join(f"w{i}" for i in random.integers(low, high, count))


def test_the_end_of_a_long_text_counts(tiny_bert):
    random, y = np.random.default_rng(0), np.arange(24) % 2
    texts = [f"{words(random, 600)} {f'w{label} ' * 300}" for label in y]
    assert Classifier(tiny_bert).fit(texts[:8], y[:8]).score(texts[8:], y[8:]) == 1
    with pytest.raises(InputError, match="limited to 1,000,000 characters"):
        Classifier(tiny_bert).fit(["w1 " * 400_000, "w2"], [0, 1])


@pytest.mark.parametrize("form", ["{notice} {text}", "{text}\n{notice}"])
def test_a_notice_that_every_text_has_changes_nothing(form, tiny_bert):
    random, y = np.random.default_rng(0), np.arange(16) % 2
    texts, notice = [f"w{label} {words(random, 4)}" for label in y], words(random, 700)
    behind = [form.format(notice=notice, text=text) for text in texts]
    plain, noticed = (Classifier(tiny_bert).fit(x[:8], y[:8]).predict_proba(x[8:]) for x in (texts, behind))
    assert noticed == pytest.approx(plain, abs=1e-4)


def test_a_prompt_and_a_truncated_dimension_are_honoured(tiny_bert, tmp_path):
    model = SentenceTransformer(tiny_bert, prompts={"ask": "w7 w8 "}, default_prompt_name="ask", truncate_dim=8)
    model.save(str(tmp_path))
    texts = ["w1 w2", "w3"]
    for prompt in (None, "w9 "):
        expected = model.encode(texts, prompt=prompt, normalize_embeddings=True)
        assert expected.shape == (2, 8)
        assert Classifier(str(tmp_path), prompt=prompt).fit(texts, [0, 1]).fitted_.x == pytest.approx(
            expected, abs=1e-5
        )


def test_a_run_a_saved_classifier_and_the_cache_notice_changed_weights(tiny_bert, cli):
    shutil.copytree(tiny_bert, "model")
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"text": [words(random, 5) for _ in range(180)], "label": [f"c{i % 15}" for i in range(180)]})
    frame.to_csv("all.csv", index=False)
    cli(
        "fit --preset text-protonet --run_dir run --data.root all.csv --data.backbone model --trainer.max_steps 1 "
        "--trainer.limit_val_batches 0"
    )
    cli("predict --support all.csv --text text --backbone model --save saved")
    before = Text("all.csv", backbone="model").tasks("test").items.rows.clone()
    weights = safetensors.torch.load_file("model/model.safetensors")
    weights["embeddings.word_embeddings.weight"].neg_()  # Which no sum of magnitudes would show.
    safetensors.torch.save_file(weights, "model/model.safetensors", {"format": "pt"})
    for line in ("test --run_dir run", "predict --classifier saved --query all.csv --output out.csv"):
        with pytest.raises(InputError, match="other weights"):
            cli(line)
    assert not Text("all.csv", backbone="model").tasks("test").items.rows.allclose(before, atol=1e-3)


def test_no_code_in_a_models_folder_runs(tiny_bert, tmp_path):
    SentenceTransformer(tiny_bert).save(str(tmp_path))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Pooling: pass\n")
    modules = json.loads((tmp_path / "modules.json").read_text())
    modules[-1]["type"] = "own.Pooling"
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(InputError):
        Classifier(str(tmp_path)).fit(["w1", "w2"], [0, 1])
    assert not (tmp_path / "ran").exists()


def test_the_default_gives_way_for_thai_and_stays_for_english(tmp_path):
    require_model(DEFAULT_TEXT_BACKBONE), require_model(MULTILINGUAL_BACKBONE)
    food, rain = ["อาหารร้านนี้อร่อยมาก", "ฉันชอบกินข้าวผัด", "แกงเขียวหวานอร่อย"], ["วันนี้ฝนตกหนัก", "พรุ่งนี้จะมีพายุ", "ฝนตกทั้งคืน"]
    classifier = Classifier().fit(food + rain, [*"fffrrr"])
    assert "Using" in classifier.summary()
    classifier.save(tmp_path / "saved")
    assert Classifier.load(tmp_path / "saved").predict(["ก๋วยเตี๋ยวอร่อยดี", "เมื่อวานฝนตก"]).tolist() == ["f", "r"]
    assert Classifier().fit(["the food is good", "it rains all night"], [0, 1]).summary() == ""


def test_a_pinned_revision_is_asked_for(monkeypatch, tiny_bert):
    asked = []

    def load(name, **options):
        asked.append((name, options["revision"]))
        return SentenceTransformer(tiny_bert)

    monkeypatch.setattr("sentence_transformers.SentenceTransformer", load)
    Classifier("maker/model@abc123").fit(["w1", "w2"], [0, 1])
    assert asked == [("maker/model", "abc123")] and not Path("maker").exists()
