"""Runs a Predictor over photos and videos, and writes what it finds into a folder."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agrikern.detect.drawing import annotate, save_picture
from agrikern.detect.photos import DataError, read_photo
from agrikern.detect.predictor import Detections, Predictor
from agrikern.detect.preparation import unique_stems
from agrikern.detect.report import Report

SAVE_SECONDS = 60  # the most work on photos that a killed run loses


@dataclass(frozen=True)
class Prediction:
    predictor: Predictor
    report: Report
    folder: Path
    pictures: bool
    save: Callable[[], None]  # writes the report
    warn: Callable[[str], None]
    progress: Callable[[Iterable[Any], int | None, str], Iterable[Any]]

    def run(self) -> None:
        photos = self.report.photos
        videos = self.report.videos
        next_save = time.monotonic()
        named = zip(photos, unique_stems(photos), strict=True)
        for path, stem in self.progress(named, len(photos), "photos"):
            if time.monotonic() >= next_save:
                self.save()
                next_save = time.monotonic() + SAVE_SECONDS
            self._attempt(self._photo, path, stem)
        for path, stem in zip(videos, unique_stems(videos), strict=True):
            self._attempt(self._video, path, stem)

    def _attempt(self, job: Callable[[Path, str], dict[str, Any]], path: Path, stem: str) -> None:
        try:
            self.report.results[path] = job(path, stem)
        except Exception as error:  # whatever one input does, the others are still done
            message = str(error) if isinstance(error, DataError) else f"{path}: {error!r}"
            self.report.errors[path] = message
            self.warn(message)

    def _found(self, frame: Any, path: Path) -> Detections:
        found = self.predictor(frame)
        if found.truncated and not self.predictor.max_detections:
            raise DataError(f"{path}: too crowded to count at once; use --tile, or a smaller one")
        return found

    def _photo(self, path: Path, stem: str) -> dict[str, Any]:
        photo = read_photo(path)
        found = self._found(photo, path)
        if found.truncated:
            self.warn(f"{path}: has more objects than were kept")
        picture = save_picture(annotate(photo, found), self.folder, stem) if self.pictures else None
        return {"picture": picture, **found.as_dict()}

    def _video(self, path: Path, stem: str) -> dict[str, Any]:
        from agrikern.detect.video import VideoReader, VideoResults

        boxes = self.folder / f"{stem}.jsonl"
        video = self.folder / f"{stem}.mp4" if self.pictures else None
        truncated = 0
        with (
            closing(VideoReader(path)) as reader,
            closing(VideoResults(boxes=boxes, video=video, rate=reader.rate)) as results,
        ):
            entry: dict[str, Any] = {
                "annotated": video and video.name,
                "boxes": boxes.name,
                "frames": 0,
            }
            self.report.started[path] = entry
            self.save()
            try:
                for frame in self.progress(reader, reader.length, path.name):
                    found = self._found(frame.pixels, path)
                    results.add(frame, found)
                    truncated += found.truncated
            finally:
                entry["frames"] = results.frames
        if truncated:
            self.warn(f"{path}: {truncated} frames have more objects than were kept")
        return entry
