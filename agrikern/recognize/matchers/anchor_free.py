"""ultralytics' heads: on each level, one branch for boxes, one for classes, and perhaps one more.

A dual head has each branch twice. One set is trained for NMS, and the other, named `one2one_…`, to
give each object one box (YOLOv10, Wang et al. 2024). The branches may be any modules, so they are
inlined on their own, and the proof has a 1×1 conv in the place of each.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from agrikern.ops.anchor_free import DecodeAnchorFree
from agrikern.ops.anchor_free.arguments import Keypoints
from agrikern.ops.anchor_free.reference import side_by_side
from agrikern.ops.conv.arguments import Source
from agrikern.program.ir import Refusal, Value
from agrikern.program.nodes import Concat, Opaque, ToContiguous
from agrikern.recognize.matchers.head import growing_maps, refuse_autocast, strides_on
from agrikern.recognize.proposal import TRIAL_SIZES, Proposal, Proven, Seen
from agrikern.recognize.scope import Scope

OPERATIONS = """
    _local_scalar_dense _softmax add arange convolution cos div floor_divide full gather max mul
    new_full remainder sigmoid sin sub topk
"""
CACHES = frozenset({"anchors", "strides", "shape"})
ONE_TO_ONE = "one2one_"
# The names of the branches, and the keys of their logits in a head's result.
BOXES = "cv2"
CLASSES = "cv3"
EXTRAS = "cv4"
KEYPOINTS = "cv4_kpts"  # YOLO26 has these two convs after its EXTRAS
DEVIATIONS = "cv4_sigma"
MASK_KEY = "mask_coefficient"
POSE_KEY = "kpts"
ANGLE_KEY = "angle"


def squashed_angle(logits: Tensor) -> Tensor:
    return (logits.sigmoid() - 0.25) * math.pi


def detached(tensors: Any) -> Any:
    return tree_map_only(Tensor, Tensor.detach, tensors)


def best_rows(decoded: Tensor, classes: int, limit: int, one_per_cell: bool) -> Tensor:
    """The best pairs of a cell and a class, as [B, limit, box + score + class + extras]."""
    count = min(limit, decoded.shape[2])
    scores = decoded[:, 4 : 4 + classes]
    # The best pairs all lie in the cells whose own best scores are highest.
    best, cells = scores.amax(1).topk(count)

    def rows_of(planes: Tensor, cells: Tensor) -> Tensor:
        return planes.gather(2, cells[:, None].expand(-1, planes.shape[1], -1)).transpose(1, 2)

    candidates = rows_of(scores, cells)
    if one_per_cell:
        labels = candidates.argmax(2)
    else:
        best, pairs = candidates.flatten(1).topk(count)
        labels = pairs % classes
        cells = cells.gather(1, pairs // classes)
    boxes = rows_of(decoded[:, :4], cells)
    extras = rows_of(decoded[:, 4 + classes :], cells)
    return torch.cat((boxes, best[..., None], labels[..., None].float(), extras), 2)


def _flat(scope: Scope, maps: list[Any]) -> Any:
    return scope.torch(side_by_side, *(scope.add(ToContiguous(x)) for x in maps))


def _with_dicts(scope: Scope, tree: Any) -> Any:
    """A program's result is lists and tuples, so a last, opaque node makes the dicts."""
    values, structure = tree_flatten(tree)

    def as_dicts(tensors: list[Tensor]) -> Any:
        return tree_unflatten(tensors, structure)

    return scope.add(Opaque(as_dicts, (values,), is_observed=True))


class Variant(NamedTuple):
    prefixes: tuple[str, ...]  # of the sets of branches that it has
    extra: str | None  # the key of the third branch's logits
    has_dicts: bool = True  # as from ultralytics 8.4 on
    form: str = "centres"
    keypoints: Keypoints | None = None
    squashes_angle: bool = False
    proto_reads_all_levels: bool = False
    is_end_to_end: bool = False

    def emit(self, scope: Scope, maps: list[Any]) -> Any:
        training = scope.setting("training")
        if not training:
            refuse_autocast(scope)
        sets = {prefix: self._branches(scope, prefix, maps) for prefix in self.prefixes}
        logits: dict[str, dict[str, Any]] = {"": {}} | {prefix: {} for prefix in sets}
        decoded = None
        if not training:
            read = ONE_TO_ONE if self.is_end_to_end else ""
            decoded, logits[read] = self._decode(scope, sets[read])
        proto = None
        if self.extra == MASK_KEY:
            proto = scope.call("proto", list(maps) if self.proto_reads_all_levels else maps[0])
        if not self.has_dicts:
            return self._as_lists(scope, sets[""], logits[""], decoded, proto)

        for prefix, branches in sets.items():
            logits[prefix] = {
                key: values if key == "feats" else logits[prefix].get(key) or _flat(scope, values)
                for key, values in branches.items()
            }
        if proto is not None:
            logits[""]["proto"] = proto
        raw: Any = logits[""]
        if ONE_TO_ONE in sets:
            raw = {"one2many": raw, "one2one": logits[ONE_TO_ONE]}
            if proto is not None:
                detach = partial(scope.torch, detached)
                raw["one2one"]["proto"] = tree_map_only(Value, detach, proto)
        raw = _with_dicts(scope, raw)
        return raw if training else (decoded if proto is None else (decoded, proto), raw)

    def _branches(self, scope: Scope, prefix: str, maps: list[Any]) -> dict[str, list[Any]]:
        """Each level's maps, by their key in the head's result."""
        training = scope.setting("training")
        if prefix and training:
            maps = [scope.torch(detached, x) for x in maps]

        def call(name: str, inputs: list[Any]) -> list[Any]:
            return [scope.call(f"{prefix}{name}.{level}", x) for level, x in enumerate(inputs)]

        results = {"boxes": call(BOXES, maps), "scores": call(CLASSES, maps), "feats": list(maps)}
        if self.extra is None:
            return results
        extras = call(EXTRAS, maps)
        if self.squashes_angle:
            extras = [scope.torch(squashed_angle, x) for x in extras]
        if KEYPOINTS not in scope.module._modules:
            return results | {self.extra: extras}
        results[self.extra] = call(KEYPOINTS, extras)
        return results | ({"kpts_sigma": call(DEVIATIONS, extras)} if training else {})

    def _decode(self, scope: Scope, branches: dict[str, list[Any]]) -> tuple[Any, dict[str, Any]]:
        head: Any = scope.module  # the proof guards whatever the head's own forward reads
        bins = None
        if _convs(head.dfl):
            bins = scope.torch(torch.flatten, scope.weight("dfl.conv.weight"))
        keys = [key for key in ("boxes", "scores", self.extra) if key]
        op = DecodeAnchorFree(
            boxes=branches["boxes"],
            classes=branches["scores"],
            strides=strides_on(scope, next(head.parameters()).device),
            bins=bins,
            extras=branches[self.extra] if self.extra else (),
            form=self.form,
            keypoints=self.keypoints,
        )
        decoded, *logits = scope.add_several(op, count=1 + len(keys))
        if self.is_end_to_end:
            decoded = scope.torch(
                best_rows,
                decoded,
                classes=head.nc,
                limit=head.max_det,
                one_per_cell=bool(getattr(head, "agnostic_nms", False)),
            )
        return decoded, dict(zip(keys, logits, strict=True))

    def _as_lists(
        self,
        scope: Scope,
        branches: dict[str, Any],
        logits: dict[str, Any],
        decoded: Any,
        proto: Any,
    ) -> Any:
        """Before 8.4, each level's boxes and classes are one map."""
        pairs = zip(branches["boxes"], branches["scores"], strict=True)
        raw: Any = [scope.add(Concat(list(map(Source, pair)))) for pair in pairs]
        if self.extra:
            extras = logits.get(self.extra) or _flat(scope, branches[self.extra])
            raw = (raw, extras) if proto is None else (raw, extras, proto)
        return raw if decoded is None else (decoded, raw)


def _convs(module: nn.Module | None) -> list[nn.Conv2d]:
    return [] if module is None else [m for m in module.modules() if isinstance(m, nn.Conv2d)]


def _pointwise(in_channels: int, branch: nn.Module) -> nn.Conv2d:
    out_channels = _convs(branch)[-1].out_channels
    return nn.Conv2d(in_channels, out_channels, 1, device="cpu", dtype=torch.float64)


class _Prototypes(nn.Module):
    """Stands in for `proto`. YOLO26's reads every level, and gives a second map in training."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, 2, 1, device="cpu", dtype=torch.float64)

    def forward(self, x: Any) -> Any:
        if not isinstance(x, list):
            return self.conv(x)
        y = self.conv(x[0]) + x[-1][:, :2, :1, :1]
        return (y, y * y) if self.training else y


def _simplify(widths: list[int], limit: int, head: Any) -> None:
    for name, branches in head._modules.items():
        if isinstance(branches, nn.ModuleList):
            for level, branch in enumerate(branches):
                in_channels = widths[level]
                if name.endswith((KEYPOINTS, DEVIATIONS)):
                    in_channels = cast(nn.Conv2d, branch).in_channels
                branches[level] = _pointwise(in_channels, branch)
    if "proto" in head._modules:
        head.proto = _Prototypes(widths[0]).train(head.training)
    head.shape = None
    head.max_det = limit


def _variants(head: Any, prefixes: tuple[str, ...], seen: Seen) -> Iterator[Proven]:
    """The head's attributes only shorten the search. The proof decides."""
    if seen.casts_to_float32:
        raise Refusal("it decodes partly in float32")
    is_end_to_end = ONE_TO_ONE in prefixes and bool(getattr(head, "end2end", False))
    base = Variant(prefixes, extra=None, is_end_to_end=is_end_to_end)
    forms = ["corners"] if is_end_to_end else ["centres", "corners"]
    if head._modules.get(prefixes[0] + EXTRAS) is None:
        tasks = [base]
    elif "proto" in head._modules:
        tasks = [base._replace(extra=MASK_KEY, proto_reads_all_levels=x) for x in (False, True)]
    elif shape := getattr(head, "kpt_shape", None):
        codings = [Keypoints(shape[1]), Keypoints(shape[1], gain=1.0, offset=0.5)]
        tasks = [base._replace(extra=POSE_KEY, keypoints=x) for x in codings]
    else:
        forms = ["rotated"]
        tasks = [base._replace(extra=ANGLE_KEY, squashes_angle=x) for x in (True, False)]
    containers = (True, False) if prefixes == ("",) else (True,)
    for form, has_dicts, task in product(forms, containers, tasks):
        yield Proven("head", task._replace(form=form, has_dicts=has_dicts).emit)


def branch_prefixes(block: nn.Module) -> tuple[str, ...]:
    """Of the sets of branches in a head. Empty for any other block."""
    children = block._modules
    return tuple(
        prefix
        for prefix in ("", ONE_TO_ONE)
        if "dfl" in children
        and all(
            prefix + name in children and isinstance(children[prefix + name], nn.ModuleList)
            for name in (BOXES, CLASSES)
        )
    )


def match(block: Any, arity: int | None) -> Iterator[Proposal]:
    if not (prefixes := branch_prefixes(block)):
        return
    lists = [child for child in block.children() if isinstance(child, nn.ModuleList)]
    if not arity or not all(len(levels) == arity and all(map(_convs, levels)) for levels in lists):
        return
    widths = [_convs(branch)[0].in_channels for branch in block._modules[prefixes[0] + BOXES]]
    shapes = growing_maps(widths)
    # The trials then have more cells than the head keeps, as many, and fewer.
    limit = sum(height * width for *_, height, width in shapes(*TRIAL_SIZES[1]))
    yield Proposal(
        OPERATIONS,
        shapes,
        partial(_variants, block, prefixes),
        caches_grids=True,
        caches=CACHES,
        simplify=partial(_simplify, widths, limit),
        limit=limit,
    )
