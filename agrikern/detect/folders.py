"""Finds the photos under a folder, and accounts for the other files."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from agrikern.detect.photos import SUFFIXES, UNREADABLE_SUFFIXES

RUN_MARKER = ".agrikern"  # in every folder that train, val and predict write
VIDEO_SUFFIXES = {
    *(".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg"),
    *(".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"),
}


class Listing(NamedTuple):
    photos: list[Path]  # with broken links and locked folders, so that reading them names the fault
    others: list[Path]  # neither photos nor label files
    runs: list[Path]  # folders of earlier results, which were not entered


def _walk(root: Path) -> Iterator[Path]:
    """Files, and the folders that it does not enter. It enters a folder once, however linked."""
    waiting = deque([root])
    seen = set(root.resolve().parents)  # a link upwards would bring in the other splits
    while waiting:
        folder = waiting.popleft()
        target = folder.resolve()
        leads_up = folder != root and target in folder.parent.resolve().parents
        if target in seen or leads_up:
            continue
        seen.add(target)
        try:
            children = sorted(folder.iterdir())
        except PermissionError:
            yield folder
            continue
        if folder != root and folder / RUN_MARKER in children:
            yield folder
            continue
        for child in children:
            if child.name.startswith("."):  # such as the `._` copies that macOS leaves
                continue
            if not child.is_dir():
                yield child
            elif child.is_symlink():  # last, so that a folder goes by its own name if it can
                waiting.append(child)
            else:
                waiting.appendleft(child)


def list_folder(root: Path) -> Listing:
    """At any depth, through links, and without hidden files and folders."""
    listing = Listing(photos=[], others=[], runs=[])
    for path in sorted(_walk(root)):
        if path.is_dir():
            is_run = any(path.glob(RUN_MARKER))
            (listing.runs if is_run else listing.photos).append(path)
        elif path.suffix.lower() != ".txt":
            is_photo = path.suffix.lower() in SUFFIXES or not path.exists()
            (listing.photos if is_photo else listing.others).append(path)
    return listing


def count_skipped(others: Iterable[Path], runs: Iterable[Path]) -> Counter[str]:
    """Each key is a phrase that follows its count."""
    notes = Counter(f"{path.suffix.lower() or 'other'} file(s) skipped" for path in others)
    notes.update("run folder(s) skipped" for _ in runs)
    return notes


def phrases(notes: Counter[str]) -> list[str]:
    return [f"{count} {phrase}" for phrase, count in notes.items() if count]


def is_video(path: Path) -> bool:
    """A video file, a camera or a named pipe."""
    has_suffix = path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()
    return has_suffix or path.is_char_device() or path.is_fifo()


def gather_photos(places: Iterable[Path]) -> tuple[list[Path], Counter[str]]:
    """Each photo among these files and folders once, readable or not, and what was skipped."""
    found: dict[Path, Path] = {}
    skipped = Counter[str]()
    for place in places:
        photos = [place]
        if place.is_dir():
            listing = list_folder(place)
            # A raw file beside its JPEG is not another photo.
            twins = {path.with_suffix("") for path in listing.photos}
            unreadable = {
                path
                for path in listing.others
                if path.suffix.lower() in UNREADABLE_SUFFIXES and path.with_suffix("") not in twins
            }
            photos = sorted([*listing.photos, *unreadable])
            others = [path for path in listing.others if path not in unreadable]
            skipped += count_skipped(others, listing.runs)
        for path in photos:
            found.setdefault(path.parent.resolve() / path.name, path)
    return list(found.values()), skipped
