"""The content of predictions.json. At any moment, each input is a result or a failure."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

NOT_REACHED = "the run was interrupted before this {kind} was done"


@dataclass(frozen=True)
class Report:
    photos: Sequence[Path]
    videos: Sequence[Path]
    results: dict[Path, dict[str, Any]] = field(default_factory=dict)  # of the inputs that are done
    errors: dict[Path, str] = field(default_factory=dict)
    started: dict[Path, dict[str, Any]] = field(default_factory=dict)  # videos, as far as they got

    @property
    def remaining(self) -> int:
        return len(self.photos) + len(self.videos) - len(self.results) - len(self.errors)

    @property
    def images(self) -> list[dict[str, Any]]:
        done = filter(self.results.__contains__, self.photos)
        return [{"image": str(path), **self.results[path]} for path in done]

    @property
    def counts(self) -> Counter[str]:
        """Of the photos. A video shows one object in many frames."""
        return sum((Counter(image["counts"]) for image in self.images), Counter())

    def content(self) -> dict[str, Any]:
        return {
            "interrupted": self.remaining > 0,
            "counts": self.counts,
            "images": self.images,
            "videos": [{"video": str(path), **entry} for path, entry in self.started.items()],
            "failures": [
                {kind: str(path), "error": self.errors.get(path, NOT_REACHED.format(kind=kind))}
                for kind, paths in (("image", self.photos), ("video", self.videos))
                for path in paths
                if path not in self.results
            ],
        }

    def __str__(self) -> str:
        sentences = []
        if self.photos:
            counts = ", ".join(f"{count} {name}" for name, count in self.counts.most_common())
            sentences.append(f"Found {counts or 'nothing'} in {len(self.images)} images.")
        for path, entry in self.started.items():
            sentences.append(f"Searched {entry['frames']} frames of {path}.")
        if self.errors:
            sentences.append(f"{len(self.errors)} failed.")
        if self.remaining:
            sentences.append(f"Interrupted with {self.remaining} not done.")
        return " ".join(sentences)
