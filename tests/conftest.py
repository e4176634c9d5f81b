import copy
import os
import shlex
from pathlib import Path

import pytest
import torch

import fewshot.cli
from fewshot.cli.repeats import keep_last
from tests.helpers import make_cifar, make_mini_imagenet, make_omniglot, make_photos


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """A cache of the tests' own, and a mirror that is no address, so that nothing is ever downloaded."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        # Shared by pytest-xdist's workers.
        base = tmp_path_factory.getbasetemp()
        patch.setenv("FEWSHOT_CACHE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"))
        patch.setenv("FEWSHOT_MIRROR", "nowhere:/")
        patch.setattr("fewshot.runs.sizing.cpu_has_bfloat16", lambda: False)  # The same on every machine.
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FEWSHOT_TEST_DATA"):
        pytest.skip("FEWSHOT_TEST_DATA does not name a folder with omniglot/ and mini-imagenet/")
    return Path(os.environ["FEWSHOT_TEST_DATA"]).absolute()


@pytest.fixture(scope="session")
def omniglot(tmp_path_factory):
    return make_omniglot(tmp_path_factory.mktemp("omniglot"))


@pytest.fixture(scope="session")
def mini_imagenet(tmp_path_factory):
    return make_mini_imagenet(tmp_path_factory.mktemp("mini"), classes=6, images=6)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("photos"), classes=15, images=8)


@pytest.fixture(scope="session")
def cifar(tmp_path_factory):
    return make_cifar(tmp_path_factory.mktemp("cifar")) / "pickled"


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda line: fewshot.cli.run(shlex.split(line))


@pytest.fixture
def overriding_cli(cli):
    """Like `cli`, for lines that end by overriding earlier options. As typed, they would be sweeps."""
    return lambda line: cli(shlex.join(keep_last(shlex.split(line))))


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """The folder of an untrained sentence-transformers model, whose words are `w0` to `w99`."""
    import transformers

    folder = tmp_path_factory.mktemp("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(100))]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def tiny_timm(monkeypatch):
    """Every timm model is one small untrained ResNet."""
    import timm

    model = timm.create_model("test_resnet", num_classes=0).eval()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: copy.deepcopy(model))
    return model
