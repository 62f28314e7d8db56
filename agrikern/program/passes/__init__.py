"""Passes turn a segment into an equal one with fewer, larger nodes. Each has a file of its own."""

from dataclasses import dataclass

from agrikern.program.ir import Node, Program, Segment, leaves
from agrikern.program.nodes import Opaque
from agrikern.program.passes.activations import name_activations
from agrikern.program.passes.attention import fuse_attention
from agrikern.program.passes.branches import fold_norms_and_branches
from agrikern.program.passes.constants import Constants, fold_constants, pack_constants
from agrikern.program.passes.epilogues import fuse_epilogues
from agrikern.program.passes.gates import fuse_gates
from agrikern.program.passes.ghost import fuse_ghost_convs, pack_taps
from agrikern.program.passes.heads import pad_head_channels
from agrikern.program.passes.layouts import convert_layouts, held_contiguous
from agrikern.program.passes.ownership import mark_owned_gradients
from agrikern.program.passes.pyramids import fuse_pyramids
from agrikern.program.passes.recompute import recompute_maps
from agrikern.program.passes.reshapes import free_layouts
from agrikern.program.passes.residuals import fuse_residuals
from agrikern.program.passes.shares import fold_shares
from agrikern.program.passes.siblings import merge_siblings
from agrikern.program.passes.sources import read_sources_in_place
from agrikern.program.passes.static import mark_static
from agrikern.program.passes.unpacking import unpack_at_once
from agrikern.program.passes.unread import remove_unread


@dataclass(frozen=True)
class Options:
    with_gradients: bool
    channels_last: bool  # the input
    weights_last: bool = False  # the convs' weights are channels-last
    constants: Constants | None = None  # the weights of a frozen model

    @property
    def is_frozen_on_gpu(self) -> bool:
        tensors = self.constants.tensors.values() if self.constants else ()
        return any(not tensor.is_cpu for tensor in tensors)


def segments(program: Program) -> list[Segment | Node]:
    """The opaque nodes, and the runs of other nodes between them."""
    parts: list[Segment | Node] = []
    for node in program.nodes:
        if isinstance(node.op, Opaque):
            parts.append(node)
        elif parts and isinstance(parts[-1], Segment):
            parts[-1].nodes.append(node)
        else:
            parts.append(Segment([node], set()))
    read_later = set(leaves(program.result))
    for part in reversed(parts):
        if isinstance(part, Segment):
            part.outputs = read_later & part.producers().keys()
        read_later.update(x for node in _nodes(part) for x in node.inputs)
    return parts


def _nodes(part: Segment | Node) -> list[Node]:
    return part.nodes if isinstance(part, Segment) else [part]


def optimize(program: Program, options: Options) -> Program:
    opaque = [node for node in program.nodes if isinstance(node.op, Opaque)]
    exposed = {*program.inputs, *leaves(program.result)}
    exposed.update(x for node in opaque for x in (*node.inputs, *node.outputs))
    contiguous = exposed & held_contiguous(program, options.channels_last, options.weights_last)
    nodes = []
    for part in segments(program):
        if isinstance(part, Segment):
            fused = _fuse(part, options)
            part = convert_layouts(fused, exposed, contiguous, options.with_gradients)
        nodes += _nodes(part)
    read = {x for node in nodes for x in node.inputs}
    weights = {value: place for value, place in program.weights.items() if value in read}
    return Program(nodes, program.inputs, program.result, weights)


def _fuse(segment: Segment, options: Options) -> Segment:
    constants = options.constants
    segment = remove_unread(fuse_attention(segment), is_frozen=constants is not None)
    segment = mark_static(unpack_at_once(free_layouts(segment)))
    segment = fuse_epilogues(name_activations(segment))
    if constants:
        segment = fold_constants(segment, constants)
        segment = fuse_epilogues(fold_norms_and_branches(segment))
    keeps_halves = options.is_frozen_on_gpu
    segment = fuse_ghost_convs(fuse_pyramids(segment), only_summed=keeps_halves)
    segment = read_sources_in_place(fuse_residuals(segment))
    if keeps_halves:  # but for those whose readers cannot take them apart
        segment = fuse_ghost_convs(segment)
    segment = pad_head_channels(fold_shares(segment))
    if options.with_gradients:
        segment = mark_owned_gradients(recompute_maps(segment))
    else:
        segment = fuse_gates(segment)
    if options.is_frozen_on_gpu:
        segment = merge_siblings(segment)
    if constants:
        segment = pack_constants(fold_constants(segment, constants), constants)
    return pack_taps(segment) if options.is_frozen_on_gpu else segment
