"""Draw `predict`'s forecasts for three held-out chicks from their first weighings, beside the mixed model's."""

import argparse
import warnings
from pathlib import Path

from matplotlib.figure import Figure

import fewshot
from scripts.groups.common import episodes, predict, train
from scripts.groups.intervals import TABLES, mixed_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path)
    parser.add_argument("--folder", type=Path, default=Path("runs/intervals"))
    options = parser.parse_args()
    fewshot.configure_process()
    warnings.simplefilter("ignore")
    name = "Chicks' weight"
    table = TABLES["test"][name]().astype({"Chick": str}).sort_values(["Chick", "Time"])
    run = options.folder / name / "table-mixed-0"
    held_out = table["Chick"].isin(train(table, "target", "table-mixed", run, ["--data.split_seed=0"]))
    support, queries = episodes(table[held_out], shots=3, first=True, repeats=1)
    forecasts = {
        "table-mixed": predict(run, support, queries),
        "statsmodels' mixed model": mixed_model(table[~held_out])(support, queries),
    }
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, chick in zip(figure.subplots(1, 3, sharey=True), queries["Chick"].unique(), strict=False):
        own = (queries["Chick"] == chick).to_numpy()
        for label, forecast in forecasts.items():
            axes.plot(queries["Time"][own], forecast["prediction"][own], label=label)
            axes.fill_between(queries["Time"][own], forecast["lower"][own], forecast["upper"][own], alpha=0.2)
        axes.plot("Time", "weight", "ko", data=support[support["Chick"] == chick], label="given")
        axes.plot("Time", "weight", "kx", data=queries[own], label="to be predicted")
        axes.set_xlabel("day")
    figure.axes[0].set_ylabel("weight (g), with 90% intervals")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(options.plot, dpi=90)


if __name__ == "__main__":
    main()
