"""The processes of one run, as torchrun starts them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    index: int = 0
    count: int = 1
    on_this_machine: int = 1

    @property
    def leads(self) -> bool:
        return self.index == 0

    def from_leader(self, make: Callable[[], T]) -> T:
        """Only the leader runs `make`, so only its machine needs the checkpoints."""
        box: list[Any] = [make() if self.leads else None]
        if self.count > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def mean(self, x: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(x)
        return x / self.count


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Ranks(device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    # Its functions keep the group that exists at import as a default argument. Imported later, by
    # DDP, it would keep gloo's threads alive into the interpreter's exit, which they can abort.
    import_module("torch.distributed.nn")
    # The others wait while the leader validates.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=3))
    try:
        yield Ranks(
            device,
            dist.get_rank(),
            dist.get_world_size(),
            int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        )
    finally:
        dist.destroy_process_group()
