"""The content of predictions.json. At any moment, each photo is a result or a failure."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

NOT_REACHED = "the run was interrupted before this photo"


@dataclass(frozen=True)
class Report:
    photos: Sequence[Path]
    results: dict[Path, dict[str, Any]] = field(default_factory=dict)
    errors: dict[Path, str] = field(default_factory=dict)

    @property
    def remaining(self) -> int:
        return len(self.photos) - len(self.results) - len(self.errors)

    @property
    def counts(self) -> Counter[str]:
        return sum((Counter(result["counts"]) for result in self.results.values()), Counter())

    def content(self) -> dict[str, Any]:
        return {
            "interrupted": self.remaining > 0,
            "counts": self.counts,
            "images": [{"image": str(path), **result} for path, result in self.results.items()],
            "failures": [
                {"image": str(path), "error": self.errors.get(path, NOT_REACHED)}
                for path in self.photos
                if path not in self.results
            ],
        }

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.counts.most_common())
        sentences = [f"Found {counts or 'nothing'} in {len(self.results)} images."]
        if self.errors:
            sentences.append(f"{len(self.errors)} failed.")
        if self.remaining:
            sentences.append(f"Interrupted with {self.remaining} not done.")
        return " ".join(sentences)
