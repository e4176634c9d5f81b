"""How far a classifier can be trusted: what is gathered as its queries stream past, and a few lines that say it."""

import math
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from datamodules.tables.cells import category
from fewshot.serving.classifier import Classifier
from fewshot.serving.labelling import Labelled
from fewshot.serving.suggesting import sample_of

_SAMPLED, _MOST_WRONG, _MOST_REJECTED, _FEWEST_MEMBERS = 4000, 2000, 60, 10
_FEWEST_AUDITED, _NONE = 5, ""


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

    def labels(self) -> list[str]:
        return sorted({label for pair in self.counts for label in pair}, key=lambda label: (label == _NONE, label))

    def sizes(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for (true, _), count in self.counts.items():
            sizes[true] += count
        return sizes


class Report:
    """Counts every query, and keeps a bounded number for the page.

    Args:
        expected: How many queries will come, if the page is wanted.

    Attributes:
        support: The mistakes on left-out examples that are a fair test.
        queries: Those on queries that have a label.
        given: How many queries got each label.
        sample: Random queries. `wrong` and `turned_away` are the first that were mislabelled, or rejected.
    """

    def __init__(self, classifier: Classifier, expected: int = 0) -> None:
        self.classifier, self.fitted, self.classes = classifier, classifier.fitted_, list(map(str, classifier.classes_))
        self._known = {category(name): name for name in self.classes} | {name: name for name in self.classes}
        self.sizes = dict(zip(self.classes, self.fitted.y.bincount(minlength=len(self.classes)).tolist(), strict=True))
        pairs = zip(*classifier.held_out_labels(), strict=True)
        self.support = Confusion(Counter((self.classes[true], self.classes[found]) for true, found in pairs))
        self.queries, self.count, self.rejected, self.outsiders, self.examples = Confusion(), 0, 0, 0, 0
        members = self.fitted.members
        self._least, self.unfamiliar = members.min().item() if len(members) >= _FEWEST_MEMBERS else -math.inf, 0
        self.given: Counter[str] = Counter()
        self.sample, self.wrong, self.turned_away = list[Labelled](), list[Labelled](), list[Labelled]()
        self._sampled, self._points = set(sample_of(expected, classifier.seed, _SAMPLED)), list[Tensor]()

    def known(self, label: str) -> str:
        """The class that a query's own label stands for, or "" if there is none."""
        return self._known.get(label) or self._known.get(category(label), _NONE)

    def add(self, answer: Labelled) -> Labelled:
        if self.count in self._sampled and answer.points is not None:
            self._points.append(answer.points[answer.place].clone())
            self.sample.append(answer._replace(points=None))
        if not answer.label and len(self.turned_away) < _MOST_REJECTED:
            self.turned_away.append(answer._replace(points=None))
        self.count, self.rejected = self.count + 1, self.rejected + (not answer.label)
        self.unfamiliar += answer.familiarity < self._least
        self.given[answer.label] += 1
        given = answer.entry.label
        if answer.is_example:
            self.examples += 1
        elif given:
            true = self.known(given)
            self.outsiders += true == _NONE
            if true or self.classifier.reject:
                self.queries.counts[true, answer.label] += 1
                if answer.label not in (true, _NONE) and len(self.wrong) < _MOST_WRONG:
                    self.wrong.append(answer._replace(points=None))
        return answer

    def held_out_line(self) -> str | None:
        verdict = self.fitted.verdict
        method = "Held-out" if verdict and verdict.kept else "Leave-one-out"
        if not self.fitted.chosen.any():
            return f"{method} accuracy on the support set: {self.support}" if self.support.total else None
        if (total := self.support.total) < _FEWEST_AUDITED:
            right = self.support.right
            return f"Too few examples were chosen at random to tell the accuracy yet ({right} of {total} right)."
        return f"{method} accuracy on the examples that were chosen at random (the audit): {self.support}"

    def query_lines(self) -> list[str]:
        lines = [f"Accuracy on the labelled queries: {self.queries}"] if self.queries.total else []
        if self.classifier.reject:
            lines.append(f"Rejected {self.rejected:,} of {self.count:,} queries as out-of-distribution.")
        if 2 * self.unfamiliar > self.count:
            lines.append(
                f"{self.unfamiliar:,} of {self.count:,} queries are further from the examples than any example is from "
                "the rest, so the accuracy and the confidence do not hold for them. Add examples like them."
            )
        if self.examples:
            lines.append(
                f"{self.examples:,} queries are also examples, and were not scored. "
                "They get the classifier's label, which may differ from yours."
            )
        if self.outsiders:
            scored = "are right if rejected" if self.classifier.reject else "were not scored"
            lines.append(f"{self.outsiders:,} queries have a label that is none of the classes, and {scored}.")
        return lines

    def mistaken(self, top: int) -> list[tuple[str, str, list[tuple[str, float]]]]:
        """The name, label and likeliest classes of examples that the rest take for another class, the surest first."""
        rows, logits = self.fitted.held_out
        if not len(rows):
            return []
        chances, y = self.classifier.probabilities(logits), self.fitted.y.cpu()[rows]
        shares, order = chances.topk(min(top, chances.shape[1]))
        found = []
        for i in chances.gather(1, y[:, None])[:, 0].argsort(stable=True).tolist():
            if order[i, 0] != y[i]:
                ranked = [
                    (self.classes[c], share) for c, share in zip(order[i].tolist(), shares[i].tolist(), strict=True)
                ]
                found.append((self.fitted.names[rows[i]], self.classes[y[i]], ranked))
        return found

    def confused_pairs(self) -> list[tuple[tuple[str, str], int]]:
        """Each true and predicted class with its count, over all left-out examples and labelled queries."""
        counts = Counter((given, ranked[0][0]) for _, given, ranked in self.mistaken(1)) + self.queries.counts
        return [(pair, count) for pair, count in counts.most_common() if pair[1] not in (pair[0], _NONE)]

    def class_rows(self) -> list[tuple[str, int, int]]:
        """Each class, how many of its tested inputs were right, and of how many. The least accurate come first."""
        both = Confusion(self.support.counts + self.queries.counts)
        tested = both.sizes()
        rows = [(name, both.counts[name, name], tested[name]) for name in self.classes]
        return sorted(rows, key=lambda row: (row[1] / row[2] if row[2] else 2, row[0]))

    def suggested(self, count: int) -> list[tuple[Labelled, str]]:
        """The sampled queries that are best labelled next, each with the reason. Rejected ones are among them."""
        if not self.sample:
            return []
        rows = [i for i, answer in enumerate(self.sample) if not answer.entry.label] or range(len(self.sample))
        answers, points = [self.sample[i] for i in rows], torch.stack([self._points[i] for i in rows])
        doubt = torch.tensor([1 - (answer.ranked[0][1] - answer.ranked[1][1]) for answer in answers])
        positions, reasons = self.classifier.suggest_among(points, doubt, count)
        return [(answers[position], reason) for position, reason in zip(positions, reasons, strict=True)]
