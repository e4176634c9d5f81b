"""What a reader must know of a table of results, in words."""

from collections.abc import Iterable, Sequence

from fewshot.interfaces.metrics import STANDARD
from fewshot.reports.grid import PRETRAINED, SHORT, UNFINISHED, Cell
from fewshot.reports.results import Result


def caption(cells: Sequence[Cell], notes: Iterable[str] = ()) -> str:
    """The protocol, the episodes, the seeds, what the interval is, and what each mark means."""
    results, seeds = [cell.entry.first for cell in cells], [len(cell.entry.seeds) for cell in cells]
    columns, kinds = {cell.column for cell in cells}, {cell.transductive for cell in cells}
    quantity = _either(_quantity(cell) for cell in cells)
    where = f" on {', '.join(cells[0].column)}" if len(columns) == 1 else ""
    rewarded = all(result.objective.name == "reinforcement" for result in results)
    split = _either({"val": "validation"}.get(result.split, result.split) for result in results)
    episodes = _either(sorted({f"{cell.entry.episodes:,}" for cell in cells if not cell.short}))
    sentences = [
        f"Mean {quantity}{where}, over {episodes} {split} {'tasks' if rewarded else 'episodes'}{_of(results)}."
    ]
    if kinds == {True}:
        sentences.append("All are transductive: their queries inform each other.")
    elif True in kinds:
        sentences.append("Transductive scores, whose queries inform each other, are ranked apart.")
    elif not rewarded:
        sentences.append("All are inductive.")
    if max(seeds) == 1:
        sentences.append(
            "Each score is of one seed, so its 95% interval is over episodes, and training noise is not included."
        )
    else:
        sentences.append(
            f"Scores are of {_either(sorted(set(seeds)))} seeds, with 95% intervals over seeds and episodes."
        )
        if min(seeds) == 1:
            sentences.append("For a score of one seed, training noise is not included.")
    sentences.append("Bold: the best, and those not significantly worse in a paired test.")
    if any(cell.entry.before is not None for cell in cells) and (len(columns) > 1 or len(kinds) > 1):
        sentences.append("In brackets: the score before adapting.")
    if few := {x.curve_episodes for x in results if x.curve_episodes < x.episodes}:
        sentences.append(f"Scores before adapting are of the first {_either(sorted(few))} episodes.")
    if any(cell.pretrained for cell in cells):
        sentences.append(f"{PRETRAINED} Starts from pre-trained weights.")
    if stops := {cell.entry.first.training.steps for cell in cells if not cell.entry.finished}:
        sentences.append(f"{UNFINISHED} Training is unfinished, at step {_either(sorted(stops))}.")
    if shorter := {cell.entry.episodes for cell in cells if cell.short}:
        sentences.append(f"{SHORT} Tested on only {_either(sorted(shorter))} episodes.")
    return " ".join([*sentences, *notes])


def _quantity(cell: Cell) -> str:
    objective, metric = cell.entry.first.objective, cell.entry.metric
    if (objective.name, metric, objective.metrics[metric].definition) == ("regression", "loss", STANDARD):
        return "squared error"
    return cell.quantity + (" (lower is better)" if objective.metrics[metric].better == "min" else "")


def _of(results: Sequence[Result]) -> str:
    """What episodes hold, and how many classes or tasks they are drawn from: an interval is true of those alone."""
    classifies, text = all(result.ways for result in results), ""
    if queries := sorted({result.queries for result in results if result.queries}):
        text = f" of {_either(queries)} {'query' if queries == [1] else 'queries'}{' a class' if classifies else ''}"
    if counts := sorted({result.data.classes for result in results if result.data.classes}):
        text += f", from {_either(counts)} held-out {'classes' if classifies else 'tasks'}"
    return text


def _either(values: Iterable[object]) -> str:
    return " or ".join(map(str, dict.fromkeys(values)))
