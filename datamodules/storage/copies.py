"""Finding examples that are copies. One would flatter every held-out score, and one in two classes teaches nothing."""

import warnings
from collections.abc import Iterable, Sequence

_LISTED = 10


def distinct(identities: Iterable[object], labels: Sequence[object], names: Sequence[object]) -> list[int]:
    """The rows to keep, in order. Copies share an identity, unless that is `None`. They are reported by name."""
    copies: dict[object, list[int]] = {}
    for row, identity in enumerate(identities):
        copies.setdefault(row if identity is None else identity, []).append(row)
    sound = {rows[0]: len({labels[row] for row in rows}) == 1 for rows in copies.values()}
    if notes := sorted((sound[rows[0]], rows) for rows in copies.values() if len(rows) > 1):
        shown = (
            f"{' = '.join(f'{names[row]!s:.200}' for row in rows[:3])} "
            f"({'counted once' if one_class else 'left out: it stands in two classes'})"
            for one_class, rows in notes[:_LISTED]
        )
        warnings.warn(
            "\n  ".join([f"Found {len(notes)} set(s) of identical (duplicate) examples:", *shown]), stacklevel=1
        )
    return [row for row, one_class in sound.items() if one_class]
