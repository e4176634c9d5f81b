"""The cache of embeddings."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import datamodules
import fewshot
from datamodules.storage.embeddings import EmbeddingCache
from datamodules.storage.sentences import SentenceModel
from fewshot.serving.images import ImageEncoder


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/embeddings.sqlite"


def embedded(numbers, model="a"):
    """The vectors of these numbers, and how many had to be computed."""
    computed = []

    def embed(positions):
        computed.extend(positions)
        return torch.tensor([[numbers[i]] * 256 for i in positions])

    vectors = EmbeddingCache(model).embedded([str(number).encode() for number in numbers], embed)
    assert vectors[:, -1].tolist() == list(numbers)
    return len(computed)


def test_it_is_bounded_keeps_the_newest_and_can_be_turned_off(file, monkeypatch):
    monkeypatch.setenv("FEWSHOT_EMBEDDINGS_GB", "0.001")
    assert [embedded(range(start, start + 100)) for start in range(0, 3000, 100)] == [100] * 30
    assert file.stat().st_size < 1.2e6
    assert [embedded(range(2900, 3000)), embedded([0, 0, 1]), embedded([2999], "another model")] == [0, 2, 1]
    monkeypatch.setenv("FEWSHOT_EMBEDDINGS_GB", "0")
    assert embedded([2999]) == 1


def test_several_writers_and_a_damaged_file_change_no_answer(file):
    file.parent.mkdir()
    file.write_bytes(b"not a database" * 100)
    assert embedded(range(5)) == 5
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(embedded, [range(start, start + 60) for start in range(0, 400, 20)]))
    assert embedded(range(440)) == 0


WRITER = """
import itertools, sys
from datamodules.storage.embeddings import EmbeddingCache

for batch in itertools.count():
    keys = [f"{sys.argv[1]} {batch} {i}".encode() for i in range(50)]
    EmbeddingCache("model").put({key: key * 100 for key in keys})
    print(batch, flush=True)
"""


def test_two_writers_that_are_killed_leave_every_finished_batch_and_no_part_of_another(monkeypatch):
    monkeypatch.delenv("FEWSHOT_EMBEDDINGS_GB", raising=False)
    writers = {name: subprocess.Popen([sys.executable, "-c", WRITER, name], stdout=subprocess.PIPE) for name in "ab"}
    try:
        for writer in writers.values():
            assert [int(writer.stdout.readline()) for _ in range(5)] == list(range(5))
    finally:
        for writer in writers.values():
            writer.kill()
    for name, writer in writers.items():
        finished = 5 + len(writer.stdout.read().split())
        writer.communicate()
        keys = [f"{name} {batch} {i}".encode() for batch in range(finished + 1) for i in range(50)]
        found = EmbeddingCache("model").get(keys)
        assert len(found) in (50 * finished, 50 * (finished + 1))
        assert all(value == key * 100 for key, value in found.items())


def test_an_image_is_embedded_once_under_any_name_and_again_when_it_or_the_model_changes(
    photos, tiny_timm, tmp_path, monkeypatch
):
    paths = [
        shutil.copy(path, tmp_path / f"{i}{path.suffix}") for i, path in enumerate(sorted(photos.glob("*/*"))[:12])
    ]
    counts, features = [], ImageEncoder.features
    monkeypatch.setattr(
        ImageEncoder, "features", lambda self, items: counts.append(len(items)) or features(self, items)
    )

    def fit(inputs=paths, **options):
        counts.clear()
        return fewshot.Classifier("resnet18", size=32, **options).fit(inputs, [0, 1] * 6).fitted_.x, sum(counts)

    first, count = fit()
    assert count == 12 and torch.equal(fit()[0], first)
    assert [fit(sorted(photos.glob("*/*"))[:12])[1], fit(squash=True)[1], fit(cache=False)[1]] == [0, 12, 12]
    times = os.stat(paths[0])
    shutil.copy(sorted(photos.glob("*/*"))[-1], paths[0]), os.utime(paths[0], ns=(times.st_atime_ns, times.st_mtime_ns))
    assert fit()[1] == 1
    next(tiny_timm.parameters()).data += 0.01
    assert fit()[1] == 12


def test_training_and_labelling_share_their_texts(tiny_bert, tmp_path, monkeypatch):
    texts = [f"w{i} w{i % 15}" for i in range(90)]
    (tmp_path / "t.csv").write_text("text,label\n" + "".join(f"{text},{i % 15}\n" for i, text in enumerate(texts)))
    datamodules.Text(tmp_path / "t.csv", backbone=tiny_bert).tasks("train")
    monkeypatch.delattr(SentenceModel, "_computed")
    assert fewshot.Classifier(tiny_bert).fit(texts[:30], [0, 1] * 15).transform(texts).shape == (90, 32)
