"""The report as one HTML file, on which labels can be judged, added and corrected."""

import base64
import hashlib
import io
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from datamodules import InputError
from datamodules.storage.digests import digest_of
from datamodules.storage.images import ImageFormat
from datamodules.storage.names import folded
from fewshot.serving.estimator import REASON
from fewshot.serving.examples import CORRECTED
from fewshot.serving.files import PATH, Entry, Layout
from fewshot.serving.inputs import name_of
from fewshot.serving.labelling import Labelled
from fewshot.serving.report import Report
from fewshot.serving.suggesting import UNCERTAIN

NAME, CHOICES = "index.html", 4
_SUGGESTED, _SUSPECTS, _PAIRS, _IN_A_GROUP, _THUMBNAIL = 30, 30, 30, 12, 128
_CHARACTERS_SHOWN, _VALUES_SHOWN, _MOST_IMAGES = 400, 20, 600
# Of all the cards, and of the cells that one card holds for the download.
_BYTES_OF_CARDS, _BYTES_OF_A_ROW = 6_000_000, 40_000


class Job(NamedTuple):
    """What the page says of its command.

    Attributes:
        files: What was read, under a heading for each kind.
        examples: Those that were read from files, and so can be corrected.
        download: The name of the table of new labels, which the next round's `command` reads.
    """

    files: Mapping[str, Sequence[Path | None]]
    layout: Layout
    examples: Sequence[Entry]
    download: str
    command: str


class Subject(NamedTuple):
    """An input that may get a card. A stored example has only its `name`. `reason` goes into the download."""

    entry: Entry | None
    name: str
    given: str | None
    ranked: list[tuple[str, float]]
    reason: str
    familiarity: float | None = None


class Cards:
    """Makes cards for as long as the page has room."""

    def __init__(self, report: Report, job: Job, template: Any) -> None:
        self.job, self.template, self.room, self.images = job, template, _BYTES_OF_CARDS, _MOST_IMAGES
        # If a card can show every class, a key means the same on all cards.
        encoder, self.keeps_order = report.fitted.encoder, len(report.classes) <= CHOICES
        format = getattr(encoder, "reader", encoder).format if encoder.kind == "image" else None
        self.format: ImageFormat | None = format and replace(format, size=_THUMBNAIL)

    def of(self, subjects: Iterable[Subject]) -> list[Any]:
        return [card for subject in subjects if (card := self._card(subject))]

    def in_turn(self, groups: Mapping[Any, Sequence[Subject]]) -> dict[Any, list[Any]]:
        """One for each group, then a second for each, so that the room is shared."""
        cards: dict[Any, list[Any]] = defaultdict(list)
        turns = zip_longest(*([(key, subject) for subject in group[:_IN_A_GROUP]] for key, group in groups.items()))
        for key, subject in filter(None, chain.from_iterable(turns)):
            cards[key] += self.of([subject])
        return cards

    def _card(self, subject: Subject) -> Any:
        if self.room <= 0 or self.images <= 0:
            return None
        cells = self._cells(subject.entry) if subject.entry else {}
        row = json.dumps({"cells": cells, "reason": subject.reason}) if cells else ""
        layout, values = self.job.layout, []
        if layout.kind == "features":
            values = [(name, cell[:_CHARACTERS_SHOWN]) for name, cell in cells.items()][:_VALUES_SHOWN]
        name = subject.name if len(subject.name) <= _CHARACTERS_SHOWN else f"{subject.name[:_CHARACTERS_SHOWN]}…"
        key = digest_of(ascii((subject.name, cells)).encode())
        if self.keeps_order:
            subject = subject._replace(ranked=sorted(subject.ranked))
        card = self.template.card(
            subject, name, values, self._thumbnail(subject.name), key, row if len(row) <= _BYTES_OF_A_ROW else ""
        )
        self.room -= len(card.encode(errors="replace"))
        return card

    def _cells(self, entry: Entry) -> dict[str, str]:
        layout = self.job.layout
        if layout.kind != "features":
            return {layout.text or PATH: str(entry.input)}
        return {name: x for name, x in entry.cells().items() if folded(name) not in (folded(layout.label), REASON)}

    def _thumbnail(self, name: str) -> str | None:
        """What the network saw, if that was an image and is still there."""
        with suppress(InputError):
            if self.format:
                pixels, self.images = self.format.read(Path(name)), self.images - 1
                image = Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0])
                image.save(buffer := io.BytesIO(), "JPEG", quality=80)
                return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        return None


def _of_query(answer: Labelled, reason: str = UNCERTAIN) -> Subject:
    x, key, label, id, _ = answer.entry
    name = str(x) if isinstance(x, Path | str) else id or f"row {key}"
    return Subject(answer.entry, name, label, answer.ranked[:CHOICES], reason, answer.familiarity)


def _held_out_examples(report: Report, job: Job) -> list[Subject]:
    """Those that the rest take for another class, the surest first."""
    entries = {name: entry for i, entry in enumerate(job.examples) for name in _names_of(entry, i)}
    return [
        Subject(entries.get(name), name, given, ranked[:CHOICES], CORRECTED + given)
        for name, given, ranked in report.mistaken(CHOICES)
    ]


def _names_of(entry: Entry, position: int) -> list[str]:
    if isinstance(entry.input, str | Path) or not entry.source:
        return [name_of(entry.input, position)]
    return [f"row {entry.key}", f"{entry.source[0].source}, row {entry.key}"]


def render(report: Report, job: Job) -> bytes:
    """The page, which stays under 10 MB."""
    folder = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["percent"] = "{:.0%}".format
    cards, mistaken = Cards(report, job, environment.get_template("card.html").module), _held_out_examples(report, job)
    suggested = cards.of(_of_query(*pair) for pair in report.suggested(_SUGGESTED))
    # Where mistakes are common, most are of inputs that are only hard.
    sure = 0.5 if 5 * len(mistaken) <= max(10, len(report.fitted.held_out.rows)) else 0.8
    suspects = cards.of([subject for subject in mistaken if subject.ranked[0][1] > sure][:_SUSPECTS])
    pairs: dict[tuple[str, str], list[Subject]] = {pair: [] for pair, _ in report.confused_pairs()[:_PAIRS]}
    for subject in (*mistaken, *map(_of_query, report.wrong)):
        pairs.get((report.known(subject.given or ""), subject.ranked[0][0]), []).append(subject)
    by_class = defaultdict(list)
    for answer in sorted(report.sample, key=lambda answer: answer.ranked[0][1]):
        by_class[answer.label].append(answer)
    # From the least to the most certain, evenly.
    spread = {
        label: list(map(_of_query, own[:: -(-len(own) // _IN_A_GROUP)])) for label, own in by_class.items() if label
    }
    rejected = cards.of(map(_of_query, report.turned_away))
    browsed = cards.in_turn({**pairs, **spread})
    script = (folder / "report.js").read_text("utf-8")
    page = environment.get_template("report.html").render(
        report=report,
        job=job,
        suggested=suggested,
        suspects=suspects,
        pairs=report.confused_pairs()[:_PAIRS],
        rejected=rejected,
        browsed=browsed,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        storage_key=digest_of(ascii((job.command, report.fitted.names)).encode()),
        reason_column=REASON,
    )
    return page.encode(errors="replace")
