"""Starts a detector from the weights of another, whose rows may be numbered differently.

Rows are aligned as the lines of a diff are: in order, so that the most parameters fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from agrikern import layers
from agrikern.models.detector import Detector
from agrikern.models.unfolding import reset_implicit_layers, unfold
from agrikern.ops.atrous.reference import standardize

# Within a family, children of one name have one job. Across families they agree only by chance.
FAMILIES = (
    (layers.Conv, layers.SAConv2d),
    (layers.C3, layers.C3Ghost, layers.C3HB, layers.BoT3),
    (layers.SPP, layers.SPPF),
)
BOX_FIELDS = 5  # x, y, width, height and objectness


@dataclass(frozen=True)
class Transfer:
    share: float  # of the model's parameters
    share_of_source: float
    random_rows: list[str]  # each its number and its module, as in "10 CBAM"
    partial_rows: list[str]
    restored_norms: list[str]  # the model's BNs that come from folded ones, for `calibrate`


@dataclass(frozen=True)
class _Unit:
    """Tensors that make sense only together: a conv and its BN, or one module's own."""

    tensors: dict[str, Tensor]
    size: int  # in parameters
    norm: nn.Module | None = None
    sac: layers.SAC | None = None

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}


@dataclass(frozen=True)
class _Row:
    index: int
    written: list[Any]  # [from, repeats, module, arguments]
    family: Any
    stride: float
    units: dict[str, _Unit]

    def pairs(self, source: "_Row") -> list[tuple[_Unit, _Unit]]:
        """Its units beside those that fit them.

        Widths double with the stride, so a narrower model's deeper rows have the shapes of this
        one's. Only a row with the same stride, or the same number, counts.
        """
        is_in_place = self.stride == source.stride or self.index == source.index
        if self.family != source.family or not is_in_place:
            return []
        return [
            (unit, source.units[name])
            for name, unit in self.units.items()
            if name in source.units and unit.shapes == source.units[name].shapes
        ]


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _units(module: Any, path: str) -> Iterator[tuple[str, _Unit]]:
    children = dict(module.named_children())
    own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    if isinstance(module, layers.Conv | layers.SAConv2d):
        sac = module if isinstance(module, layers.SAC) else None
        weight = own.pop("weight") if sac else children.pop("conv").weight
        norm = children.pop("bn")
        tensors = {"filter": weight} | norm.state_dict()
        size = weight.numel() + _count(norm)
        yield f"{path}.conv", _Unit(tensors, size, norm, sac)
    if own:
        size = sum(x.numel() for x in own.values() if isinstance(x, nn.Parameter))
        yield path, _Unit(own, size, norm=module if isinstance(module, nn.BatchNorm2d) else None)
    for name, child in children.items():
        yield from _units(child, f"{path}.{name}")


def _rows(model: Detector) -> list[_Row]:
    rows = []
    for index, written in enumerate(model.yaml["backbone"] + model.yaml["head"]):
        layer = model.model[index]
        blocks = layer if isinstance(layer, nn.Sequential) else [layer]  # a row's repeats
        family = next((f for f in FAMILIES if isinstance(blocks[0], f)), type(blocks[0]))
        units = dict(unit for i, block in enumerate(blocks) for unit in _units(block, str(i)))
        rows.append(_Row(index, written, family, model.input_strides[index], units))
    return rows


def _align(rows: list[_Row], sources: list[_Row]) -> list[tuple[_Row, _Row]]:
    """Needleman-Wunsch without gap costs.

    Of equally good alignments, it takes the one with the most rows that are written alike, which
    include those without weights, and then the one that pairs early rows.
    """
    # best[i][j] is the (parameters, likeness) of rows[i:] against sources[j:].
    best = [[(0, 0)] * (len(sources) + 1) for _ in range(len(rows) + 1)]
    paired = set()
    for i, row in reversed(list(enumerate(rows))):
        for j, source in reversed(list(enumerate(sources))):
            parameters, likeness = best[i + 1][j + 1]
            parameters += sum(unit.size for unit, _ in row.pairs(source))
            if row.family == source.family:
                likeness += sum(a == b for a, b in zip(row.written, source.written, strict=True))
            best[i][j] = max((parameters, likeness), best[i + 1][j], best[i][j + 1])
            if best[i][j] == (parameters, likeness):
                paired.add((i, j))
    aligned = []
    i = j = 0
    while i < len(rows) and j < len(sources):
        if (i, j) in paired:
            aligned.append((rows[i], sources[j]))
            i += 1
            j += 1
        elif best[i][j] == best[i + 1][j]:
            i += 1
        else:
            j += 1
    return aligned


def _copy(unit: _Unit, source: _Unit) -> None:
    tensors = source.tensors
    if source.sac and not unit.sac:  # the filter that a SAC applies is a standardised one
        sac = source.sac
        tensors = tensors | {"filter": standardize(sac.weight, sac.weight_gamma, sac.weight_beta)}
    for name, tensor in unit.tensors.items():
        tensor.copy_(tensors[name])
    if unit.sac and not source.sac:  # its loader sets γ and β so that a plain filter stays itself
        unit.sac.load_state_dict({"weight": tensors["filter"]}, strict=False)


def _copy_head(head: Any, source: Any) -> int:
    """Pairs the levels by stride. With other classes, boxes and objectness are kept."""
    if not isinstance(source, layers.Detect) or head.na != source.na:
        return 0
    both_implicit = isinstance(head, layers.IDetect) and isinstance(source, layers.IDetect)
    if isinstance(source, layers.IDetect) and not both_implicit:
        source.fuse()
    if isinstance(head, layers.IDetect) and not both_implicit:
        reset_implicit_layers(head)
    strides = source.stride.tolist()
    if sorted(head.stride.tolist()) != sorted(strides) and head.nl == source.nl:
        strides = head.stride.tolist()  # every level has moved, as with another stem
    fields = head.no if head.nc == source.nc else BOX_FIELDS
    taken = 0
    for level, stride in enumerate(head.stride.tolist()):
        if stride not in strides:
            continue
        other = level if strides[level : level + 1] == [stride] else strides.index(stride)
        if head.m[level].in_channels != source.m[other].in_channels:
            continue
        per_field = [
            (head.m[level].weight, source.m[other].weight),
            (head.m[level].bias, source.m[other].bias),
        ]
        if both_implicit:
            per_field.append((head.im[level].implicit, source.im[other].implicit))
            taken += head.ia[level].implicit.copy_(source.ia[other].implicit).numel()
        for mine, theirs in per_field:
            kept = theirs.reshape(source.na, source.no, -1)[:, :fields]
            taken += mine.view(head.na, head.no, -1)[:, :fields].copy_(kept).numel()
    return taken


@torch.no_grad()
def transfer(source: Detector, model: Detector) -> Transfer:
    """Copies into `model`, which ends in a Detect, all that fits but the anchors."""
    source, folded_norms = unfold(source)
    *rows, _ = all_rows = _rows(model)
    taken = [0] * len(all_rows)
    restored = []
    for row, source_row in _align(rows, _rows(source)):
        for unit, source_unit in row.pairs(source_row):
            _copy(unit, source_unit)
            taken[row.index] += unit.size
            if source_unit.norm in folded_norms:
                restored.append(unit.norm)
    source_size = _count(source)
    taken[-1] = _copy_head(model.model[-1], source.model[-1])

    random_rows: list[str] = []
    partial_rows: list[str] = []
    for row, count in zip(all_rows, taken, strict=True):
        if count < _count(model.model[row.index]):
            (partial_rows if count else random_rows).append(f"{row.index} {row.written[2]}")
    return Transfer(
        share=sum(taken) / _count(model),
        share_of_source=sum(taken) / max(source_size, 1),
        random_rows=random_rows,
        partial_rows=partial_rows,
        restored_norms=[name for name, module in model.named_modules() if module in restored],
    )
