"""What a user would otherwise take, on the test episodes of the `gp-`, `pixels-` and `completion-` presets."""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.interpolate import RBFInterpolator
from scipy.special import softmax
from scipy.stats import norm

import datamodules
import fewshot
from datamodules import Episode

GRID = 16
ADAM_RATES = 3e-4, 1e-3, 3e-3, 1e-2


def gaussian_processes(data: datamodules.GaussianProcess, episode: Episode) -> list[float]:
    """The log-likelihood under the Bayesian posterior over the length and the scale, and under the likeliest pair."""
    x, y, queries, targets = (part.double().numpy()[:, 0] for part in episode)
    true, middles = data.functions, (np.arange(GRID) + 0.5) / GRID
    lengths, scales = (low + (high - low) * middles for low, high in (true.length, true.scale))

    def correlations(a: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * ((a[:, None] - x) / lengths[:, None, None]) ** 2)

    # One eigendecomposition for each length serves every scale. Arrays are (scales, lengths, …).
    values, vectors = np.linalg.eigh(correlations(x))
    signal = scales[:, None, None] ** 2
    variances, projected, cross = signal * values + true.noise**2, y @ vectors, correlations(queries) @ vectors
    evidence = -0.5 * (projected**2 / variances + np.log(variances)).sum(2).ravel()
    means = (signal * np.einsum("lqn,sln->slq", cross, projected / variances)).reshape(GRID**2, -1)
    explained = signal**2 * np.einsum("lqn,sln->slq", cross**2, 1 / variances)
    spreads = (signal + true.noise**2 - explained).reshape(GRID**2, -1)
    mean, best = softmax(evidence) @ means, evidence.argmax()
    answers = (mean, softmax(evidence) @ (spreads + (means - mean) ** 2)), (means[best], spreads[best])
    return [norm.logpdf(targets, centre, np.sqrt(variance)).mean() for centre, variance in answers]


def psnr(found: np.ndarray, truth: torch.Tensor) -> float:
    return -10 * np.log10(np.mean((found - truth.numpy()) ** 2))


def adam_from_a_random_start(episode: Episode, rate: float) -> float:
    torch.manual_seed(0)
    network, (x, y, queries, targets) = fewshot.SIREN(2, 3), episode
    optimiser = torch.optim.Adam(network.parameters(), rate)
    for _ in range(3):
        optimiser.zero_grad()
        (network(x) - y).square().mean().backward()
        optimiser.step()
    return psnr(network(queries).detach().numpy(), targets)


def interpolations(episode: Episode) -> list[float]:
    """The nearest given pixel, and a spline with a linear kernel."""
    x, y, queries, targets = episode
    nearest = y[torch.cdist(queries, x).argmin(1)].numpy()
    return [psnr(nearest, targets), psnr(RBFInterpolator(x, y, kernel="linear")(queries), targets)]


def report(names: list[str], scores: list[list[float]]) -> None:
    for name, column in zip(names, torch.tensor(scores, dtype=torch.float64).T, strict=True):
        print("{}: {mean:.2f} ± {ci95:.2f}".format(name, **fewshot.interval(column)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="A folder with CIFAR-100's images.")
    root, functions = parser.parse_args().root, datamodules.GaussianProcess()
    scores = [gaussian_processes(functions, functions.episode("test", i)) for i in range(3000)]
    report(["The Bayesian posterior", "A kernel fitted to each task"], scores)
    whole, part = datamodules.Pixels(root), datamodules.Pixels(root, shots=100)
    tried = {
        rate: np.mean([adam_from_a_random_start(whole.episode("val", i), rate) for i in range(30)])
        for rate in ADAM_RATES
    }
    rate = max(tried, key=lambda rate: tried[rate])
    report([f"Adam at {rate}"], [[adam_from_a_random_start(whole.episode("test", i), rate)] for i in range(1000)])
    report(["Nearest pixel", "Linear spline"], [interpolations(part.episode("test", i)) for i in range(1000)])


if __name__ == "__main__":
    main()
