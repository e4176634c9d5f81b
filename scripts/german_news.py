"""Label German news with `fewshot predict` and default options, from eight articles of each section."""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import pandas as pd

import fewshot.cli
from datamodules.storage.hub import DEFAULT_TEXT_BACKBONE

SHOTS, SEEDS = 8, range(3)


def accuracy(articles: pd.DataFrame, seed: int, options: list[str]) -> float:
    support = articles.groupby("label").sample(SHOTS, random_state=seed)
    queries = articles.drop(support.index)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        support.to_csv("support.csv", index=False)
        queries[["text"]].to_csv("query.csv", index=False)
        files = ["--support", "support.csv", "--query", "query.csv", "--output", "out.csv"]
        fewshot.cli.run(["predict", *files, "--text", "text", *options])
        return (pd.read_csv("out.csv").label.to_numpy() == queries.label.to_numpy()).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="10kGNAD's articles, with the columns text and label.")
    articles = pd.read_csv(parser.parse_args().table)
    for name, options in {"Default options": [], "MiniLM, named": ["--backbone", DEFAULT_TEXT_BACKBONE]}.items():
        scores = [100 * accuracy(articles, seed, options) for seed in SEEDS]
        print(f"{name}: {sum(scores) / len(scores):.1f} ({', '.join(f'{x:.1f}' for x in scores)})", flush=True)


if __name__ == "__main__":
    main()
