"""An activation that is written out, such as x · σ(x), becomes the one that kernels fuse."""

from typing import Any

import torch
from torch import Tensor

from agrikern.ops.activation import KINDS, Activation
from agrikern.ops.norm_act import NormAct
from agrikern.program.ir import Node, Segment, Value
from agrikern.program.nodes import Add
from agrikern.program.traced import Traced

PARTS = {
    *("add", "sub", "mul", "div", "truediv", "neg", "exp", "sigmoid", "tanh", "softplus", "erf"),
    *("clamp", "clip", "clamp_min", "hardtanh"),
}
TOLERANCE = 1e-7  # PyTorch's own hard sigmoid has 1/6 in fp32


def _is_part(op: Any) -> bool:
    if type(op) is NormAct:
        return op.norm is None and op.residual is None
    return type(op) is Add or (type(op) is Traced and op.template.name in PARTS)


def _activation_of(x: Value, nodes: list[Node]) -> Activation | None:
    """These functions are piecewise smooth, so a fine grid and a wide one tell them apart."""
    fine = torch.linspace(-12, 12, 769, dtype=torch.float64, device="cpu")
    wide = torch.logspace(-8, 30, 153, dtype=torch.float64, device="cpu")
    known: dict[Value, Tensor] = {x: torch.cat((fine, wide, -wide))}
    for node in nodes:
        known[node.output] = node.op.reference(*map(known.get, node.op.operands()))
    for activation in map(Activation, KINDS[1:]):
        expected = activation(known[x])
        if torch.allclose(known[nodes[-1].output], expected, rtol=TOLERANCE, atol=1e-12):
            return activation
    return None


def name_activations(segment: Segment) -> Segment:
    readers = segment.readers()
    # For each value that is a function of one other: that one, and the nodes between them.
    formulas: dict[Value, tuple[Value, list[Node]]] = {}
    nodes: list[Node] = []
    for node in segment.nodes:
        nodes.append(node)
        terms = [formulas.get(x, (x, [])) for x in node.inputs]
        if not _is_part(node.op) or len({x for x, _ in terms}) != 1:
            continue
        x = terms[0][0]
        parts = list({id(part): part for _, path in terms for part in path}.values())
        formula = [*parts, node]
        inside = set(map(id, formula))
        is_private = all(id(reader) in inside for part in parts for reader in readers[part.output])
        is_new = parts or type(node.op) is Traced
        activation = is_new and is_private and not x.is_weight and _activation_of(x, formula)
        if activation:
            named = Node(NormAct(x, activation=activation), node.outputs, node.block)
            nodes = [*(other for other in nodes if id(other) not in inside), named]
            formula = [named]
            readers = segment.with_nodes([*nodes, *_after(segment, node)]).readers()
        formulas[node.output] = x, formula
    return segment.with_nodes(nodes)


def _after(segment: Segment, node: Node) -> list[Node]:
    place = next(i for i, other in enumerate(segment.nodes) if other is node)
    return segment.nodes[place + 1 :]
