"""What a reader must know of a table of results, in words."""

from collections.abc import Iterable, Sequence

from fewshot.reports.grid import PRETRAINED, SHORT, UNFINISHED, Cell


def caption(cells: Sequence[Cell], notes: Iterable[str] = ()) -> str:
    """The protocol, the episodes, the seeds, what the interval is, and what each mark means."""
    results, seeds = [cell.entry.first for cell in cells], [len(cell.entry.seeds) for cell in cells]
    columns, kinds = {cell.column for cell in cells}, {cell.transductive for cell in cells}
    quantity = _either(cell.quantity for cell in cells)
    where = f" on {', '.join(cells[0].column)}" if len(columns) == 1 else ""
    queries = {result["queries"] for result in results if result["queries"]}
    each = " a class" if all(result["ways"] for result in results) else ""
    with_queries = (
        f" with {_either(sorted(queries))} {'query' if queries == {1} else 'queries'}{each}" if queries else ""
    )
    split = _either({"val": "validation"}.get(result["split"], result["split"]) for result in results)
    episodes = _either(sorted({f"{cell.entry.episodes:,}" for cell in cells if not cell.short}))
    sentences = [f"Mean {quantity}{where}, over {episodes} {split} episodes{with_queries}."]
    if kinds == {False}:
        sentences.append("All scores are inductive.")
    else:
        which = "All scores are transductive" if kinds == {True} else "Transductive scores are ranked apart"
        sentences.append(f"{which}: their queries inform each other.")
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
    sentences.append("Bold: the best, and whatever is not significantly worse on paired episodes.")
    if any(cell.entry.before is not None for cell in cells) and (len(columns) > 1 or len(kinds) > 1):
        sentences.append("In brackets: the score before adapting.")
    if any(cell.pretrained for cell in cells):
        sentences.append(f"{PRETRAINED} Starts from pre-trained weights.")
    if stops := {cell.entry.first["training"]["steps"] for cell in cells if not cell.entry.finished}:
        sentences.append(f"{UNFINISHED} Training is unfinished, at step {_either(sorted(stops))}.")
    if shorter := {cell.entry.episodes for cell in cells if cell.short}:
        sentences.append(f"{SHORT} Tested on only {_either(sorted(shorter))} episodes.")
    return " ".join([*sentences, *notes])


def _either(values: Iterable[object]) -> str:
    return " or ".join(map(str, dict.fromkeys(values)))
