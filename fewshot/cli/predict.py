"""Label images, or a table's rows, from a few examples of each class."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from datamodules import InputError
from fewshot.cli.support import choose_learner, inputs_of, read_support, report_unreadable, support_parser
from fewshot.reports.tabulate import write_csv
from fewshot.runs.outputs import claim
from fewshot.serving.images import ImageTask


def main(command: str, arguments: Sequence[str]) -> int:
    parser = support_parser(command, __doc__)
    parser.add_argument("--query", type=Path, required=True, help="An image, a folder tree, or a table.")
    parser.add_argument("--output", type=Path, required=True, help="The CSV file to write.")
    parser.add_argument("--device", default="cpu", help="Where to compute, such as cuda (default: cpu).")
    options = parser.parse_args(arguments)
    if not options.query.exists():
        raise InputError(f"--query {options.query} does not exist.")
    if options.output.suffix.lower() != ".csv" or options.output.is_dir():
        raise InputError(f"--output must be a .csv file, but is {options.output}.")
    claim(options.output, rb"\A((path|row),label,confidence|row,prediction)\r?\n", [options.query, *inputs_of(options)])
    try:
        device = torch.empty(0, device=options.device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use --device {options.device}: {str(error).splitlines()[0]}") from error

    learner = choose_learner(options).to(device)
    task = read_support(learner, options)
    if learner.transductive or (task.classes and task.adapted.transductive):
        warnings.warn("This learner is transductive: each label depends on the other queries.", stacklevel=1)
    if task.classes:
        header = ["path" if isinstance(task, ImageTask) else "row", "label", "confidence"]
        right, held_out = task.adapted.leave_one_out()
        if held_out:
            print(f"Leave-one-out accuracy on the support set: {right / held_out:.1%} ({right} of {held_out})")
    else:
        header = ["row", "prediction"]
    rows = write_csv(options.output, header, task.label(options.query))
    print(f"Wrote {rows:,} prediction(s) to {options.output}")
    return report_unreadable(task.unreadable)
