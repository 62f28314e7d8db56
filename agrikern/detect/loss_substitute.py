"""Decides, call by call, whether our loss may run in place of one instance of a host's."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from agrikern.detect import loss_probe
from agrikern.detect.loss_probe import Batch, Loss
from agrikern.detect.loss_state import NotShownEqual, Snapshot
from agrikern.detect.losses import ComputeLoss
from agrikern.ops.box_loss.reference import KINDS

RECHECK_EVERY = 500  # calls
SAMPLE = 3  # images of a real batch that are compared in fp64; all would take gigabytes
MAX_PROBES = 10  # a loss whose settings keep changing would spend its time being probed
# For the whole batch's result, which the host rounds to half precision under autocast.
ROUGH_TOLERANCE = 0.05


class Substitute:
    """The host's code runs, and is compared with ours, whenever a call is new in some way.

    That is the first call, one after any state that the loss can read has changed, one with new
    shapes, dtypes or modes, and one in every RECHECK_EVERY. Any difference is final.
    """

    def __init__(self, call: FunctionType, report: Callable[[str], None]) -> None:
        self._call = call
        self._report = report
        self._is_refused = False
        self._ours: Loss | None = None
        self._snapshot: Snapshot | None = None
        self._signatures: set[object] = set()
        self._calls = 0
        self._probes = 0

    def __call__(self, loss: object, *args: Any, **kwargs: Any) -> Any:
        if self._is_refused:
            return self._call(loss, *args, **kwargs)
        try:
            batch = _batch_of(args, kwargs)
            snapshot = Snapshot(loss, self._call)
        except Exception as error:
            self._refuse(loss, error)
            return self._call(loss, *args, **kwargs)

        if self._snapshot is None or snapshot.facts != self._snapshot.facts:
            self._snapshot = snapshot
            self._ours = None
            self._signatures.clear()
        self._calls += 1
        if self._calls % RECHECK_EVERY == 0:
            self._signatures.discard(_signature(batch))
        if self._ours and _signature(batch) in self._signatures:
            try:
                return self._ours(*batch)
            except ValueError:  # such as a class out of range, which a one-class host ignores
                return self._call(loss, *args)

        result = self._call(loss, *args)
        try:
            if Snapshot(loss, self._call).facts != snapshot.facts:
                raise NotShownEqual("it changes its state as it runs")
            if all(level.isfinite().all() for level in batch.predictions):  # fp16 may overflow
                self._compare(loss, batch, result)
        except torch.OutOfMemoryError:
            pass  # the next call tries again
        except Exception as error:  # a fork's code can fail on a probe in any way
            self._refuse(loss, error)
        return result

    def _compare(self, loss: object, batch: Batch, result: Any) -> None:
        total, items = result
        device = batch.predictions[0].device
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            sample = batch.first_images(SAMPLE)
            if self._ours:
                ours = self._first_equal(loss, [self._ours], [sample])
            else:
                self._probes += 1
                if self._probes > MAX_PROBES:
                    raise NotShownEqual("its settings keep changing")
                candidates = [_ours_like(loss, kind, with_sum=len(items) == 4) for kind in KINDS]
                batches = chain([sample], loss_probe.hard_batches(batch.predictions))
                ours = self._first_equal(loss, candidates, batches)
        with torch.no_grad():
            for mine, theirs in zip(ours(*batch), (total, items), strict=True):
                if not torch.allclose(mine, theirs, rtol=ROUGH_TOLERANCE):
                    raise NotShownEqual(f"it differs in {batch.predictions[0].dtype}")
        self._ours = ours
        self._signatures.add(_signature(batch))
        self._report(
            f"{type(loss).__name__} gives the same values and gradients as "
            "agrikern.detect.ComputeLoss, which runs in its place"
        )

    def _first_equal(self, loss: object, candidates: list[Loss], batches: Iterable[Batch]) -> Loss:
        for batch in batches:
            expected = loss_probe.results_of_host(loss, self._call, batch)
            differences = {
                ours: loss_probe.difference(ours, batch, expected) for ours in candidates
            }
            candidates = [ours for ours, name in differences.items() if name is None]
            if not candidates:
                raise NotShownEqual(
                    f"it differs from ours in its {next(iter(differences.values()))}"
                )
        return candidates[0]

    def _refuse(self, loss: object, error: Exception) -> None:
        self._is_refused = True
        is_reason = isinstance(error, NotShownEqual)
        reason = str(error) if is_reason else f"it could not be compared ({error!r})"
        self._report(f"{type(loss).__name__} runs its own code: {reason}")


def _batch_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Batch:
    if kwargs or len(args) != 2:
        raise NotShownEqual("it is called with other arguments than (predictions, targets)")
    predictions, targets = args
    is_list = isinstance(predictions, list | tuple)
    if not is_list or not all(isinstance(x, Tensor) for x in (*predictions, targets)):
        raise NotShownEqual("its arguments are not a list of tensors and a tensor")
    return Batch(predictions, targets)


def _signature(batch: Batch) -> object:
    """What a loss can ask about a call without reading a value, but for the number of targets."""
    return (
        *((x.shape, x.dtype, x.device, x.requires_grad) for x in batch.predictions),
        (batch.targets.shape[1:], batch.targets.dtype, batch.targets.device),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(batch.predictions[0].device.type),
    )


def _ours_like(loss: Any, box_loss: str, with_sum: bool) -> Loss:
    """With the host's settings and its live anchors. YOLOv7's items end with their sum."""
    head = SimpleNamespace(anchors=loss.anchors)
    model = SimpleNamespace(model=[head], hyp=dict(loss.hyp), gr=getattr(loss, "gr", 1.0))
    compute = ComputeLoss(model, box_loss=box_loss)

    def with_fourth_item(predictions: Sequence[Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
        total, items = compute(predictions, targets)
        return total, torch.cat((items, items.sum(0, keepdim=True)))

    return with_fourth_item if with_sum else compute
