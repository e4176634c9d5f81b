"""Small data sets, and a small learner of every kind."""

import io
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from PIL import Image

import datamodules
import fewshot
from datamodules.storage.ravi import CLASSES

REPOSITORY = Path(__file__).parent.parent
SHAPE = (1, 16, 16)


def conv(outputs=None, **options):
    return fewshot.Conv4(SHAPE, outputs, **{"filters": 6} | options)


# A new method joins the contract, distribution and backbone tests by being listed here.
# Each entry takes a function that builds a network from its number of outputs.
METHODS = {
    "maml": lambda net: fewshot.MAML(net(3), inner_lr=0.2, inner_steps=2, lr=0.01),
    "fomaml": lambda net: fewshot.FOMAML(net(3), inner_lr=0.2, inner_steps=2, lr=0.01),
    "reptile": lambda net: fewshot.Reptile(net(3), inner_lr=0.1, inner_steps=3, inner_batch=4, eval_inner_steps=6),
    "reptile-adam": lambda net: fewshot.Reptile(net(3), inner_optimizer="adam", inner_steps=3, inner_batch=4),
    "joint": lambda net: fewshot.Joint(net(3), inner_lr=0.1, inner_steps=5, lr=0.01),
    "metasgd": lambda net: fewshot.MetaSGD(net(3), inner_lr=0.2, lr=0.01),
    "anil": lambda net: fewshot.ANIL(net(None), outputs=3, inner_lr=0.2, inner_steps=2, lr=0.01),
    "mamlpp": lambda net: fewshot.MAMLPlusPlus(net(3), inner_lr=0.2, inner_steps=2, lr=0.01),
    "lstm": lambda net: fewshot.LSTMMetaLearner(net(3), inner_lr=0.2, inner_steps=2, hidden=3, lr=0.01),
    "maml-any": lambda net: fewshot.MAML(net(None), any_ways=True, inner_steps=2, normalisation="running", lr=0.01),
    "reptile-any": lambda net: fewshot.Reptile(net(None), any_ways=True, inner_steps=3, inner_batch=4, inner_lr=0.1),
    "protomaml": lambda net: fewshot.ProtoMAML(net(None), inner_lr=0.05, inner_steps=2, lr=0.01),
    "unicorn": lambda net: fewshot.UnicornMAML(net(None), inner_steps=2, lr=0.01),
    "finetune": lambda net: fewshot.Finetune(net(None), classes=24, head_steps=3, lr=0.01),
    "boil": lambda net: fewshot.BOIL(net(3), inner_lr=0.5, inner_steps=2, lr=0.01),
    "imaml": lambda net: fewshot.ImplicitMAML(
        net(3), inner_lr=0.05, inner_steps=4, regulariser=10, solver_steps=2, lr=0.02
    ),
    "metacurvature": lambda net: fewshot.MetaCurvature(net(3), inner_lr=0.2, lr=0.01),
    "learned-rates": lambda net: fewshot.LearnedRateMAML(net(3), inner_lr=0.2, per_weight=True, rate_speed=3, lr=0.01),
    "cavia": lambda net: fewshot.CAVIA(net(3), context=8, shifted=["*bias"], inner_lr=2.0, inner_steps=2, lr=0.02),
    "metabaseline": lambda net: fewshot.MetaBaseline(net(None), lr=0.01),
    "feat": lambda net: fewshot.FEAT(net(None), temperature=4.0, lr=0.01),
    "relation": lambda net: fewshot.RelationNetwork(net(None), hidden=16, lr=0.01),
    "baselinepp": lambda net: fewshot.BaselinePlusPlus(net(None), classes=24, head_steps=3, lr=0.01),
    "protonet": lambda net: fewshot.ProtoNet(net(None), lr=0.01),
    "matching": lambda net: fewshot.MatchingNetwork(net(None), lr=0.01),
    "matching-context": lambda net: fewshot.MatchingNetwork(net(None), full_context=True, lr=0.01),
    "ridge": lambda net: fewshot.Ridge(net(None), lr=0.01),
    "logistic": lambda net: fewshot.Logistic(net(None), lr=0.01),
    "simpleshot": lambda net: fewshot.SimpleShot(net(None), classes=24, lr=0.01),
    "incontext": lambda net: fewshot.InContext(net(None), outputs=3, width=16, heads=1, layers=1, lr=0.01),
}
# Methods that predict a mean and a variance, from one number to one.
REGRESSORS = {
    "cnp": lambda: fewshot.CNP(fewshot.MLP(1, hidden=[4], activation="tanh"), outputs=1, width=6, layers=1),
    "tnp": lambda: fewshot.TNP(
        fewshot.SIREN(1, hidden=[4], omega=2), outputs=1, width=8, layers=2, heads=2, optimizer="muon-all"
    ),
    "dkt": lambda: fewshot.DeepKernelGP(fewshot.MLP(1, hidden=[3]), with_inputs=True, input_shape=[1], kernels=3),
    "mixed": lambda: fewshot.MixedEffects(fewshot.MLP(1, 4, [3], "tanh"), input_shape=[1], objective="gaussian"),
    "maml-gaussian": lambda: fewshot.MAML(fewshot.MLP(1, 2, [4], "tanh"), objective="gaussian", inner_steps=2),
}
TRANSDUCTIVE = fewshot.BDCSPN, fewshot.LaplacianShot, fewshot.TIM, fewshot.AlphaTIM, fewshot.PTMAP


class Narrow(fewshot.MLP):
    def __init__(self, input_shape: list[int] | None = None, outputs: int | None = None):
        super().__init__(input_shape, outputs, hidden=[3])


class Patterns(datamodules.EpisodicDataModule):
    """Noisy copies of random images: 24 classes in each split."""

    def __init__(self, ways: int = 3, shots: int = 2, queries: int = 2, **kwargs):
        defaults = {"tasks_per_step": 5, "val_episodes": 4, "test_episodes": 7}
        super().__init__(ways=ways, shots=shots, queries=queries, **defaults | kwargs)

    def load(self, split):
        from datamodules.sampling.augment import Augment
        from datamodules.storage.items import ArrayItems

        draws = datamodules.Draws(0, split, range(24))
        images = torch.from_numpy(draws.uniform(1, *SHAPE) + 0.3 * draws.uniform(8, *SHAPE)).float().flatten(0, 1)
        classes = {f"{split}{i}": np.arange(8 * i, 8 * i + 8) for i in range(24)}
        return datamodules.ClassTasks(
            ArrayItems(images), classes, split, Augment(shift=0.02) if split == "train" else None
        )


def patterns_for(learner, **options):
    return Patterns(supervised_batch=6 if learner.supervised else None, **options)


def trainer(steps=-1, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    defaults = {"accelerator": "cpu", "num_sanity_val_steps": 0}
    return lightning.Trainer(max_steps=steps, **quiet | defaults | options)


def double(episode):
    return episode.to(torch.device("cpu"), torch.float64)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def meta_gradient(learner, episode):
    weights = [w for w in learner.parameters() if w.requires_grad]
    return flat(torch.autograd.grad(learner.meta_loss(episode).loss, weights, materialize_grads=True))


def assert_matches_finite_differences(learner, episode, directions=3, rtol=1e-5):
    weights = [w for w in learner.parameters() if w.requires_grad]
    start, gradient = flat(weights), meta_gradient(learner, episode)

    def loss_at(point):
        with torch.no_grad():
            for weight, part in zip(weights, point.split([w.numel() for w in weights]), strict=True):
                weight.copy_(part.view_as(weight))
            return learner.meta_loss(episode).loss

    for _ in range(directions):
        step = 1e-6 * torch.nn.functional.normalize(torch.randn_like(start), dim=0)
        difference = (loss_at(start + step) - loss_at(start - step)) / 2
        torch.testing.assert_close(gradient @ step / 1e-6, difference / 1e-6, rtol=rtol, atol=1e-8)
    loss_at(start)


def command(*arguments, **options):
    """The real command, in a process of its own."""
    line = [sys.executable, "-m", "fewshot", *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def require_model(name):
    """Skip where the hub cannot be reached and the model is not in its cache."""
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


def stored(run, which="last"):
    return torch.load(Path(run, "checkpoints", f"{which}.ckpt"), weights_only=True)


def make_omniglot(root, training=12):
    """The two archives, with random drawings under real alphabets' names."""
    random = np.random.default_rng(0)
    parts = {"images_background": {"Greek": training, "Hebrew": 5}, "images_evaluation": {"Angelic": 4, "Keble": 5}}
    for part, alphabets in parts.items():
        with zipfile.ZipFile(root / f"{part}.zip", "w") as archive:
            for alphabet, characters in alphabets.items():
                for character, drawing in np.ndindex(characters, 20):
                    Image.fromarray(random.random((35, 35)) > 0.2).save(file := io.BytesIO(), "PNG")
                    name = f"{part}/{alphabet}/character{character + 1:02}/0001_{drawing + 1:02}.png"
                    archive.writestr(name, file.getvalue())
    return root


def make_mini_imagenet(root, classes, images):
    random = np.random.default_rng(0)
    for split, names in CLASSES.items():
        for name in sorted(names)[:classes]:
            (root / split / name).mkdir(parents=True)
            for i in range(images):
                image = Image.fromarray(random.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize((84, 84))
                image.save(root / split / name / f"{name}{2 * i + 1:08}.jpg")
    return root


def make_cifar(root):
    """Three random images of each class, in `pickled/` and in `folders/`."""
    random = np.random.default_rng(0)
    names = sorted(name for split in datamodules.CIFARFS.class_names.values() for name in split.split())
    (pickles := root / "pickled" / "cifar-100-python").mkdir(parents=True)
    (pickles / "meta").write_bytes(pickle.dumps({"fine_label_names": names}))
    for part, each in (("train", 2), ("test", 1)):
        labels = random.permutation(np.repeat(range(100), each)).tolist()
        pixels = random.integers(256, size=(len(labels), 3, 32, 32), dtype=np.uint8)
        (pickles / part).write_bytes(pickle.dumps({"data": pixels.reshape(-1, 3072), "fine_labels": labels}))
        for i, (label, image) in enumerate(zip(labels, pixels, strict=True)):
            (folder := root / "folders" / part / names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"{999 - i}.png")
    return root


def make_photos(root, classes, images):
    """Each class is a coarse colour pattern, under a little noise."""
    random = np.random.default_rng(0)
    for label in range(classes):
        (folder := root / f"class{label:02}").mkdir(parents=True)
        pattern = random.integers(216, size=(4, 4, 3))
        for i in range(images):
            pixels = (pattern + random.integers(40, size=(4, 4, 3))).astype(np.uint8)
            Image.fromarray(pixels).resize((40, 32)).save(folder / f"{i}.png")
    return root
