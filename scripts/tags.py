"""Micro-F1 of `Classifier`'s tags on NLU++, beside one-against-rest logistic regression on the same features."""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier

import fewshot


def scores(texts: pd.Series, tags: pd.DataFrame, support: np.ndarray) -> list[float]:
    known, others = texts[support].tolist(), texts[~support].tolist()
    ours = fewshot.Classifier().fit(known, tags[support])
    logistic = OneVsRestClassifier(LogisticRegression(C=10, class_weight="balanced"))
    logistic.fit(ours.transform(known), tags[support])
    found = ours.predict(others), logistic.predict(ours.transform(others))
    return [f1_score(tags[~support], predicted, average="micro") for predicted in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="NLU++'s banking texts, with the columns text, intents and fold.")
    options = parser.parse_args()
    fewshot.configure_process()
    warnings.simplefilter("ignore")
    table = pd.read_csv(options.file, keep_default_na=False)
    tags = table["intents"].str.get_dummies(";").drop(columns="", errors="ignore")
    # The published 10-fold setting: two of the 20 folds are the examples, and the rest are scored.
    found = [scores(table["text"], tags, (table["fold"] // 2 == fold).to_numpy()) for fold in range(10)]
    print("Ours {:.3f}, logistic regression {:.3f}".format(*np.mean(found, 0)))


if __name__ == "__main__":
    main()
