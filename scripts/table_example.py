"""Few-shot regression on a real table, beside a per-task fit and a pooled fit. Needs statsmodels and scikit-learn.

The table is the World Bank's fertility rate by country and year, as statsmodels ships it. A task is a
country: given its rate in three years, predict its rate in others.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import statsmodels.datasets.fertility
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import datamodules
import fewshot.cli

EPISODES = 1000


def baselines(data: datamodules.Table) -> dict[str, list[float]]:
    """Errors on the test episodes, in the scaled units of a result file."""
    rows = data.tasks("train").draw(datamodules.Draws(0, "pool", range(2000)), data.size("train"))
    pooled = make_pipeline(PolynomialFeatures(3), LinearRegression())
    pooled.fit(rows.query_x.flatten(0, 1).numpy(), rows.query_y.flatten(0, 1).numpy())
    errors: dict[str, list[float]] = {}
    for i in range(EPISODES):
        x, y, queries, targets = (part.numpy() for part in data.episode("test", i))
        predictions = {
            "pooled cubic": pooled.predict(queries),
            "per-task line": LinearRegression().fit(x, y).predict(queries),
            "pooled cubic, shifted per task": pooled.predict(queries) + (y - pooled.predict(x)).mean(),
        }
        for name, values in predictions.items():
            errors.setdefault(name, []).append(float(np.mean((values - targets) ** 2)))
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/fertility"))
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    wide = statsmodels.datasets.fertility.load_pandas().data.rename(columns={"Country Name": "country"})
    table = wide.melt("country", [name for name in wide if name.isdigit()], "year", "fertility").dropna()
    table.to_csv(path := options.folder / "fertility.csv", index=False)

    settings = {
        "root": path,
        "task": "country",
        "target": "fertility",
        "shots": 3,
        "queries": 20,
        "min_rows": 40,
    }
    data, run = datamodules.Table(**settings), options.folder / "ridge"  # type: ignore[arg-type]
    flags = [f"--data.{name}={value}" for name, value in settings.items()]
    fewshot.cli.run(
        ["fit", "--preset", "table-ridge", f"--run_dir={run}", f"--trainer.max_steps={options.steps}", *flags]
    )
    fewshot.cli.run(["test", f"--run_dir={run}"])
    errors = baselines(data) | {
        "table-ridge": json.loads((run / "results/test.json").read_text())["per_episode"]["loss"]
    }
    print("| Method | MSE, in (births per woman)² |")
    for name, values in errors.items():
        own_units = np.array(values) * data.format.deviation[-1] ** 2
        print(f"| {name} | {own_units.mean():.3f} ± {1.96 * own_units.std(ddof=1) / EPISODES**0.5:.3f} |")


if __name__ == "__main__":
    main()
