"""Log loss for a new group, from five of its labelled rows: `predict` beside three classical models."""

import argparse
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV

import fewshot
from scripts.groups.common import episodes, predict, train
from scripts.groups.intervals import of_r

#: Each table's columns are the group, the features, and a label that has two values.
TABLES = {
    "test": {
        "Verbal aggression by person": of_r("lme4", "VerbAgg", "id Anger Gender btype situ mode r2"),
        "Union membership by worker": of_r("plm", "Males", "nr school exper married wage union"),
        "Prenatal care by community": of_r("mlmRev", "guPrenat", "cluster childAge motherAge indig momEd TV prenat"),
        "Contraception by district": of_r("mlmRev", "Contraception", "district livch age urban use"),
    },
    "validation": {
        "Minority pupils by school": of_r("mlmRev", "Hsb82", "school sx ses mAch minrty"),
        "Vaccination by community": of_r("mlmRev", "guImmun", "comm kid2p mom25p ord ethn momEd rural immun"),
        "Bacteria by child": of_r("MASS", "bacteria", "ID trt week y"),
        "Pupils' sex by school": of_r("mlmRev", "Chem97", "school score age gcsescore gender"),
    },
}


def classical(known: pd.DataFrame, support: pd.DataFrame, queries: pd.DataFrame, yes: str) -> dict[str, np.ndarray]:
    """Each model's probability that a query's label is `yes`."""
    every = pd.get_dummies(pd.concat([known, support, queries]).iloc[:, 1:-1], drop_first=True).to_numpy(float)
    every = (every - every[: len(known)].mean(0)) / every[: len(known)].std(0)
    x, support_x, query_x = np.split(every, [len(known), len(known) + len(support)])
    y, support_y = ((rows.iloc[:, -1] == yes).to_numpy() for rows in (known, support))
    members = pd.get_dummies(known.iloc[:, 0]).to_numpy(float)
    mixed = sm.BinomialBayesMixedGLM(y, sm.add_constant(x), members, np.zeros(members.shape[1], int)).fit_vb()
    grid = np.linspace(-5, 5, 81)
    intercepts = mixed.fe_mean[0] + np.exp(mixed.vcp_mean[0]) * grid
    own, pooled = np.empty(len(queries)), LogisticRegressionCV(scoring="neg_log_loss").fit(x, y)
    found = {"Pooled": pooled.predict_proba(query_x)[:, 1], "For each group": own, "Mixed logistic": own.copy()}
    for name in queries.iloc[:, 0].unique():
        given, asked = (support.iloc[:, 0] == name).to_numpy(), (queries.iloc[:, 0] == name).to_numpy()
        # Half an example of each class at the group's centre, since its rows may all have one label.
        padded = np.r_[support_x[given], [support_x[given].mean(0)] * 2], np.r_[support_y[given], True, False]
        weights = [1] * given.sum() + [0.5, 0.5]
        own[asked] = LogisticRegression(C=0.3).fit(*padded, weights).predict_proba(query_x[asked])[:, 1]
        chances = expit((support_x[given] @ mixed.fe_mean[1:])[:, None] + intercepts)
        log_likelihood = np.log(np.where(support_y[given, None], chances, 1 - chances)).sum(0)
        posterior = softmax(log_likelihood - grid**2 / 2)
        found["Mixed logistic"][asked] = expit((query_x[asked] @ mixed.fe_mean[1:])[:, None] + intercepts) @ posterior
    return found


def row(table: pd.DataFrame, folder: Path, options: argparse.Namespace, others: list[str]) -> dict[str, float]:
    table = table.astype({table.columns[0]: str, table.columns[-1]: str})[:8000]
    yes, losses, found = table.iloc[:, -1].max(), defaultdict(float), {}
    for preset in options.presets:
        held_out = table.iloc[:, 0].isin(train(table, "label", preset, folder / preset, others))
        support, queries = episodes(table[held_out], options.shots, first=False, repeats=5)
        found = found or classical(table[~held_out], support, queries, yes)
        answers = predict(folder / preset, support, queries)
        found[f"`{preset}`"] = np.where(answers["label"] == yes, answers["confidence"], 1 - answers["confidence"])
    for name, chances in found.items():
        losses[name] = -np.log(np.where(queries.iloc[:, -1] == yes, chances, 1 - chances).clip(1e-7)).mean()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `fewshot fit`.")
    parser.add_argument("--folder", type=Path, default=Path("runs/groups"))
    parser.add_argument("--presets", nargs="+", default=["table-maml", "table-mixedlogistic"])
    parser.add_argument("--tables", choices=list(TABLES), default="test")
    parser.add_argument("--shots", type=int, default=5)
    options, others = parser.parse_known_args()
    fewshot.configure_process()
    warnings.simplefilter("ignore")
    for number, (name, load) in enumerate(TABLES[options.tables].items()):
        losses = row(load(), options.folder / name, options, others)
        if not number:
            print(f"| Table | {' | '.join(losses)} |")
        print(f"| {name} | {' | '.join(f'{loss:.3f}' for loss in losses.values())} |", flush=True)


if __name__ == "__main__":
    main()
