"""The training loop."""

import math
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn
from torch.utils.data import DataLoader

from agrikern.detect import runs
from agrikern.detect.augment import TrainingImages, collate
from agrikern.detect.dataset import Dataset, Split
from agrikern.detect.photos import DataError
from agrikern.detect.plots import plot_curves
from agrikern.detect.ranks import Ranks
from agrikern.detect.recipe import MAX_GRADIENT, ModelEMA, Schedule, Settings, as_json, make_loss
from agrikern.detect.start import Start, share_without_anchor, starting_model
from agrikern.detect.validation import evaluate, scoring_predictor
from agrikern.models import Detector, storage
from agrikern.models.letterboxing import as_input
from agrikern.models.unfolding import calibrate

PLOT_SECONDS = 120  # drawing the curves takes a noticeable part of a short epoch
LOSS_TERMS = ("box_loss", "obj_loss", "cls_loss")


def without_progress(items: Iterable[Any], total: int, label: str) -> Iterable[Any]:
    return items


@dataclass(frozen=True)
class Context:
    """What may differ between a run and its resumption."""

    ranks: Ranks
    workers: int | None = None
    say: Callable[[str], None] = print
    progress: Callable[[Iterable[Any], int, str], Iterable[Any]] = without_progress


def _cache_bytes(ranks: Ranks) -> int:
    """A quarter of the memory, or of a container's limit, shared between the ranks here."""
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        free = min(free, int(text))
    return free // 4 // ranks.on_this_machine


class _Batches:
    """This rank's share of each batch of the current epoch. Every rank gets as many images."""

    def __init__(self, count: int, settings: Settings, ranks: Ranks) -> None:
        self.count = count
        self.settings = settings
        self.ranks = ranks
        self.epoch = 0

    def __len__(self) -> int:
        return math.ceil(self.count / self.settings.batch_size)

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        order = list(range(self.count))
        random.Random(f"{self.settings.seed} {self.epoch}").shuffle(order)
        order += (order * self.ranks.count)[: -self.count % self.ranks.count]
        for first in range(0, len(order), self.settings.batch_size):
            mine = order[first : first + self.settings.batch_size][
                self.ranks.index :: self.ranks.count
            ]
            yield [(self.epoch, index) for index in mine]


class Trainer:
    def __init__(
        self, settings: Settings, context: Context, resumed: storage.Stored | None = None
    ) -> None:
        """Checks all the data before it returns."""
        self.settings = settings
        self.context = context
        ranks = context.ranks
        if settings.batch_size % ranks.count:
            raise ValueError(
                f"the batch size must be a multiple of the {ranks.count} ranks, got "
                f"{settings.batch_size}"
            )
        dataset = Dataset.read(Path(settings.data))
        self.names = dataset.names
        self.history = list[dict[str, float]]()
        if resumed and list(resumed.model.names.values()) != self.names:
            raise DataError(f"{dataset.file}: its classes have changed since the run began")
        model, restored_norms = (
            Start(resumed.model, [])
            if resumed
            else ranks.from_leader(lambda: starting_model(settings, self.names, context.say))
        )
        self.model: Detector = model.to(ranks.device)
        self.val = self._read(dataset, "val", _cache_bytes(ranks) // 4) if ranks.leads else None
        train = self._read(dataset, "train", _cache_bytes(ranks))
        if (share := share_without_anchor(model, train.samples, settings.image_size)) > 0.02:
            context.say(
                f"{share:.0%} of the boxes fit no anchor. For small objects, try `agrikern prepare "
                "--tile`"
            )

        on_gpu = ranks.device.type == "cuda"
        self.batches = _Batches(len(train.samples), settings, ranks)
        cores = len(os.sched_getaffinity(0)) // ranks.on_this_machine
        workers = (
            context.workers
            if context.workers is not None
            else min(cores - 1 if on_gpu else cores // 8, 8)
        )
        self.loader = DataLoader(
            TrainingImages(train.samples, settings.image_size, settings.seed),
            batch_sampler=self.batches,
            num_workers=max(workers, 0),
            collate_fn=collate,
            pin_memory=on_gpu,
            persistent_workers=workers > 0,
            generator=torch.Generator(),
        )
        if restored_norms:
            images, _ = next(iter(self.loader))
            calibrate(self.model, restored_norms, as_input(images, ranks.device))
        self.amp = on_gpu if settings.amp is None else settings.amp
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=self.amp and on_gpu)
        self.schedule = Schedule(self.model, settings, len(self.batches))
        self.average = ModelEMA(self.model)
        if resumed:
            self._restore(resumed)
        self.loss = make_loss(self.model, settings)
        self.val_loss = make_loss(self.average.model, settings)
        self.network: Any = (
            nn.parallel.DistributedDataParallel(self.model) if ranks.count > 1 else self.model
        )

    def _read(self, dataset: Dataset, name: str, cache_bytes: int) -> Split:
        split = dataset.split(name, self.settings.image_size, cache_bytes)
        if not any(len(sample.boxes) for sample in split.samples):
            raise DataError(f"{dataset.file}: the {name} split has no boxes")
        self.context.say(f"{name}: {split}")
        return split

    def _snapshot(self) -> storage.Stored:
        tensors = {f"model/{name}": x for name, x in self.model.state_dict().items()}
        for name, parameter in self.model.named_parameters():
            if (
                momentum := self.schedule.optimizer.state.get(parameter, {}).get("momentum_buffer")
            ) is not None:
                tensors[f"momentum/{name}"] = momentum
        state = {
            "settings": as_json(vars(self.settings)),
            "history": self.history,
            "updates": self.average.updates,
            "scaler": self.scaler.state_dict(),
        }
        return storage.Stored(self.average.model, state, tensors)

    def _restore(self, stored: storage.Stored) -> None:
        self.model.load_state_dict(
            {name: stored.tensors[f"model/{name}"] for name in self.model.state_dict()}
        )
        for name, parameter in self.model.named_parameters():
            if (momentum := stored.tensors.get(f"momentum/{name}")) is not None:
                self.schedule.optimizer.state[parameter]["momentum_buffer"] = momentum.to(
                    parameter.device, copy=True
                )
        self.history = stored.training["history"]
        self.average.updates = stored.training["updates"]
        if stored.training["scaler"]:
            self.scaler.load_state_dict(stored.training["scaler"])

    def _train_epoch(self, epoch: int) -> Tensor:
        """Returns the mean of the three loss terms. The last batch always ends a step."""
        ranks = self.context.ranks
        optimizer = self.schedule.optimizer
        count = len(self.batches)
        totals = torch.zeros(3, device=ranks.device)
        waiting = 0
        self.batches.epoch = epoch
        torch.manual_seed(hash((self.settings.seed, epoch, ranks.index)))  # for dropped paths
        self.network.train()
        batches = self.context.progress(
            self.loader, count, f"epoch {epoch + 1}/{self.settings.epochs}"
        )
        for index, (images, targets) in enumerate(batches):
            waiting += 1
            steps = waiting >= self.schedule.advance(epoch, index) or index == count - 1
            with nullcontext() if steps or ranks.count == 1 else self.network.no_sync():
                with torch.autocast(ranks.device.type, enabled=self.amp):
                    loss, terms = self.loss(
                        self.network(as_input(images, ranks.device)),
                        targets.to(ranks.device, non_blocking=True),
                    )
                self.scaler.scale(loss * ranks.count).backward()
            totals += terms[:3]
            if steps:
                self.scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT, foreach=True)
                self.scaler.step(optimizer)
                self.scaler.update()
                optimizer.zero_grad()
                self.average.update(self.model)
                waiting = 0
        return ranks.mean(totals / count)

    def run(self, folder: Path) -> None:
        """Trains the epochs that are left. Writing `last` is what completes an epoch."""
        plotted = -math.inf
        if self.val and not self.history:
            storage.write(folder / runs.LAST, self._snapshot())
        if self.val:
            text = yaml.safe_dump(as_json(vars(self.settings)), sort_keys=False, allow_unicode=True)
            storage.write_atomically(folder / "settings.yaml", text.encode())
        for epoch in range(len(self.history), self.settings.epochs):
            start = time.perf_counter()
            terms = self._train_epoch(epoch)
            if not (
                terms.isfinite().all()
                and all(x.isfinite().all() for x in self.average.model.parameters())
            ):
                raise ValueError(
                    f"the loss is not finite in epoch {epoch + 1}; the checkpoints are from "
                    "before. Try a lower --learning-rate, or --no-amp"
                )
            if self.val:
                self._record(epoch, terms.tolist(), self.val, start, folder)
                if time.perf_counter() - plotted > PLOT_SECONDS:
                    plot_curves(self.history, folder / "curves.png")
                    plotted = time.perf_counter()
        if self.val:
            runs.write_csv(self.history, folder / "results.csv")
            plot_curves(self.history, folder / "curves.png")

    def _record(
        self, epoch: int, terms: list[float], val: Split, start: float, folder: Path
    ) -> None:
        predictor = scoring_predictor(
            self.average.model,
            val.samples,
            image_size=self.settings.image_size,
            batch_size=self.settings.batch_size // self.context.ranks.count,
        )
        scores, _, val_terms = evaluate(predictor, val.samples, self.names, loss=self.val_loss)
        row = {
            "epoch": epoch + 1,
            **dict(zip(LOSS_TERMS, terms, strict=True)),
            "precision": scores.mean.precision,
            "recall": scores.mean.recall,
            "map50": scores.mean.ap50,
            "map50_95": scores.mean.ap50_95,
            "fitness": scores.fitness,
            "learning_rate": self.schedule.current_rate,
            "seconds": time.perf_counter() - start,
            **{f"val_{name}": x for name, x in zip(LOSS_TERMS, val_terms, strict=True)},
        }
        if all(scores.fitness >= earlier["fitness"] for earlier in self.history):
            storage.write(folder / runs.BEST, storage.Stored(self.average.model, None, {}))
        self.history.append(row)
        storage.write(folder / runs.LAST, self._snapshot())
        runs.write_csv(self.history, folder / "results.csv")
        shown = (
            f"{key} {value:.4g}"
            for key, value in row.items()
            if key not in ("fitness", "learning_rate") and not key.startswith("val_")
        )
        self.context.say("  ".join(shown))
