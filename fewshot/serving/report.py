"""How far a classifier can be trusted, in a few lines and as one HTML page."""

import base64
import heapq
import io
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from datamodules import InputError
from datamodules.tables.cells import category
from fewshot.serving.classifier import Classifier
from fewshot.serving.labelling import Labelled

PAGE = "index.html"
_CARDS, _CLASSES_SHOWN, _THUMBNAIL = 24, 30, 160
_SUSPECT_ABOVE, _FEWEST_MEMBERS = 0.5, 10
_NONE = ""


class Card(NamedTuple):
    """One input on the page."""

    name: str
    given: str | None
    ranked: list[tuple[str, float]]
    familiarity: float | None = None


@dataclass
class Confusion:
    """Counts of (true, predicted) labels. An empty label stands for none of the classes."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)

    @property
    def total(self) -> int:
        return self.counts.total()

    @property
    def right(self) -> int:
        return sum(count for (true, predicted), count in self.counts.items() if true == predicted)

    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%, which holds near 100% too."""
        right, total, z = self.right, self.total, 1.959964
        half = z * (right * (total - right) / total + z * z / 4) ** 0.5
        return (right + z * z / 2 - half) / (total + z * z), (right + z * z / 2 + half) / (total + z * z)

    def __str__(self) -> str:
        low, high = self.interval()
        return f"{self.right / self.total:.1%} ({self.right} of {self.total}), 95% interval {low:.1%} to {high:.1%}"

    def labels(self) -> tuple[list[str], int]:
        """Those of the commonest mistakes, if not all can be shown, and how many there are."""
        mistakes = [pair for pair, _ in self.counts.most_common() if pair[0] != pair[1]]
        every = dict.fromkeys(label for pair in (*mistakes, *self.counts) for label in pair)
        return sorted(list(every)[:_CLASSES_SHOWN], key=lambda label: (label == _NONE, label)), len(every)

    def sizes(self) -> Counter[str]:
        return Counter(true for true, _ in self.counts.elements())


class Report:
    """Gathers what the page needs as queries stream past."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier, self.fitted, self.classes = classifier, classifier.fitted_, list(map(str, classifier.classes_))
        self._known = {category(name): name for name in self.classes} | {name: name for name in self.classes}
        rows, logits = self.fitted.held_out
        self._held_out = list(zip(rows.tolist(), self.fitted.y.cpu()[rows].tolist(), logits.softmax(1), strict=True))
        self.support = Confusion(Counter((self.classes[y], self.classes[p.argmax()]) for _, y, p in self._held_out))
        self.queries, self.count, self.rejected, self.outsiders, self.examples = Confusion(), 0, 0, 0, 0
        members = self.fitted.members
        self._least, self.unfamiliar = members.min().item() if len(members) >= _FEWEST_MEMBERS else -math.inf, 0
        self._doubtful: list[tuple[float, int, Labelled]] = []

    def add(self, answer: Labelled) -> Labelled:
        self.count, self.rejected = self.count + 1, self.rejected + (not answer.label)
        self.unfamiliar += answer.familiarity < self._least
        if (given := answer.entry.label) and answer.is_example:
            self.examples += 1
        elif given:
            true = self._known.get(given) or self._known.get(category(given), _NONE)
            self.outsiders += true == _NONE
            if true or self.classifier.reject:
                self.queries.counts[true, answer.label] += 1
        keep = heapq.heappush if len(self._doubtful) < _CARDS else heapq.heappushpop
        keep(self._doubtful, (-answer.ranked[0][1], -self.count, answer))
        return answer

    @property
    def method(self) -> str:
        verdict = self.fitted.verdict
        return "Held-out" if verdict and verdict.kept else "Leave-one-out"

    def held_out_line(self) -> str | None:
        return f"{self.method} accuracy on the support set: {self.support}" if self.support.total else None

    def query_lines(self) -> list[str]:
        lines = [f"Accuracy on the labelled queries: {self.queries}"] if self.queries.total else []
        if self.classifier.reject:
            lines.append(f"Rejected {self.rejected:,} of {self.count:,} queries as none of the classes.")
        if 2 * self.unfamiliar > self.count:
            lines.append(
                f"{self.unfamiliar:,} of {self.count:,} queries are further from the examples than any example is from "
                "the rest, so the accuracy and the confidence do not hold for them. Add examples like them."
            )
        if self.examples:
            lines.append(f"{self.examples:,} queries are also examples, and were not scored.")
        if self.outsiders:
            scored = "are right if rejected" if self.classifier.reject else "were not scored"
            lines.append(f"{self.outsiders:,} queries have a label that is none of the classes, and {scored}.")
        return lines

    def suspects(self) -> list[Card]:
        """Examples that the rest take for another class, the surest first."""
        odd = sorted(
            (p[y].item(), row, y, p) for row, y, p in self._held_out if p.argmax() != y and p.max() > _SUSPECT_ABOVE
        )
        return [
            Card(self.fitted.names[row], self.classes[y], [(self.classes[p.argmax()], p.max().item())])
            for _, row, y, p in odd[:_CARDS]
        ]

    def doubtful(self) -> list[Card]:
        def name(answer: Labelled) -> str:
            x, key, _, id = answer.entry
            return str(x) if isinstance(x, Path) else f"{id or f'row {key}'}{f': {x}' if isinstance(x, str) else ''}"

        answers = (answer for *_, answer in sorted(self._doubtful, reverse=True))
        return [Card(name(x), x.entry.label, x.ranked[:2], x.familiarity) for x in answers]

    def thumbnail(self, name: str) -> str | None:
        """What the network saw, if that was an image and is still there."""
        with suppress(InputError):
            if self.fitted.encoder.kind == "image":
                pixels: Any = self.fitted.encoder.read(Path(name))
                image = Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0])
                image.resize((_THUMBNAIL, _THUMBNAIL)).save(buffer := io.BytesIO(), "JPEG", quality=85)
                return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        return None

    def page(self) -> bytes:
        template = Path(__file__).with_name("report.html").read_text("utf-8")
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
        environment.filters["percent"] = "{:.0%}".format
        sizes = dict(zip(self.classes, self.fitted.y.bincount().tolist(), strict=True))
        return environment.from_string(template).render(report=self, sizes=sizes).encode(errors="replace")
