"""Reads video files and cameras, and writes annotated video, one frame at a time."""

import json
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch

from agrikern.detect.drawing import annotate
from agrikern.detect.photos import DataError
from agrikern.detect.predictor import Detections

TICK = Fraction(1, 90_000)  # seconds: MPEG's clock
USUAL_RATE = Fraction(25)  # for a stream that states none
BT601 = 6  # FFmpeg's number of the matrix that it converts RGB with
# Fragments play even if the process is killed. On closing, the file becomes an ordinary MP4.
MP4_OPTIONS = {"movflags": "hybrid_fragmented", "frag_duration": "1000000", "flush_packets": "1"}


class VideoFrame(NamedTuple):
    pixels: np.ndarray  # uint8 RGB [H, W, 3], as a player shows it
    seconds: float  # since the first frame


class VideoReader:
    """A file, a named pipe, or a Video4Linux camera such as /dev/video0."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.is_char_device():
                self._container = av.open(str(path), format="v4l2")
            else:  # a playlist under a video's name must not reach the network
                options = {"protocol_whitelist": "file"}
                self._container = av.open(f"file:{path.absolute()}", options=options)
        except av.FFmpegError as error:
            raise DataError(f"{path}: not a readable video or camera ({error.strerror})") from None
        if not self._container.streams.video:
            self.close()
            raise DataError(f"{path}: has no video stream")
        self._stream = self._container.streams.video[0]
        rate = self._stream.guessed_rate or USUAL_RATE
        self.rate = Fraction(rate.numerator, rate.denominator)
        self.length = self._stream.frames or None  # where the file states it

    def __iter__(self) -> Iterator[VideoFrame]:
        origin = None
        count = 0
        try:
            for frame in self._container.decode(self._stream):
                time = float(count / self.rate) if frame.time is None else frame.time
                origin = time if origin is None else origin
                upright = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                yield VideoFrame(np.ascontiguousarray(upright), seconds=time - origin)
                count += 1
        except av.FFmpegError as error:
            reason = f"cannot be read after {count} frames ({error.strerror})"
            raise DataError(f"{self.path}: {reason}") from None
        if not count:
            raise DataError(f"{self.path}: has no frames")

    def close(self) -> None:
        self._container.close()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A Ctrl-C within the block takes effect after it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if received:
        signal.raise_signal(signal.SIGINT)


class VideoResults:
    """A line of JSON for each frame, and perhaps the annotated video. Both hold the same frames."""

    def __init__(self, boxes: Path, video: Path | None, rate: Fraction) -> None:
        self.frames = 0
        self._rate = rate
        self._video = video
        self._stream: Any = None
        self._last_tick = -1
        self._files = ExitStack()
        self._lines = self._files.enter_context(boxes.open("w", encoding="utf-8", buffering=1))

    def add(self, frame: VideoFrame, found: Detections) -> None:
        line = {"frame": self.frames, "seconds": round(frame.seconds, 4), **found.as_dict()}
        with _uninterrupted():
            if self._video:
                photo = torch.from_numpy(frame.pixels).permute(2, 0, 1)
                self._encode(np.asarray(annotate(photo, found)), frame.seconds)
            self._lines.write(f"{json.dumps(line)}\n")
            self.frames += 1

    def _encode(self, pixels: np.ndarray, seconds: float) -> None:
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:  # 4:2:0 chroma needs even sides
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        if self._stream is None:
            self._start(width=pixels.shape[1], height=pixels.shape[0])
        picture = av.VideoFrame.from_ndarray(pixels, format="rgb24")
        self._last_tick = max(round(seconds / TICK), self._last_tick + 1)
        picture.pts = self._last_tick
        picture.time_base = TICK
        self._stream.container.mux(self._stream.encode(picture))

    def _start(self, width: int, height: int) -> None:
        container = av.open(f"file:{self._video}", "w", format="mp4", options=MP4_OPTIONS)
        self._files.enter_context(container)
        stream = container.add_stream("h264", rate=self._rate, options={"preset": "veryfast"})
        stream.codec_context.width = width
        stream.codec_context.height = height
        stream.codec_context.pix_fmt = "yuv420p"
        stream.codec_context.colorspace = BT601
        stream.codec_context.time_base = TICK
        self._files.callback(lambda: container.mux(stream.encode()))  # the frames it holds back
        self._stream = stream

    def close(self) -> None:
        with _uninterrupted():
            self._files.close()
