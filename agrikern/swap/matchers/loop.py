"""The hosts' layer loop: `model` is a Sequential whose layers name their inputs in `f`."""

from collections.abc import Callable
from typing import Any

from torch import nn

from agrikern.layers.fusion import Binder, Refusal
from agrikern.layers.fusion.loop import LayerLoop, route
from agrikern.swap.trace import Node, trace

# Where the hosts keep the loop. Their `forward` only chooses between it and test-time augmentation.
METHODS = ("_forward_once", "forward_once", "_predict_once")


def layers_of(block: nn.Module) -> list[Any]:
    layers: Any = block._modules.get("model")
    has_routes = isinstance(layers, nn.Sequential) and all(hasattr(layer, "f") for layer in layers)
    return list(layers) if has_routes else []


def match(block: nn.Module, method: Callable[..., Any]) -> Binder | None:
    if not (layers := layers_of(block)):
        return None
    if getattr(block, "traced", False):
        raise Refusal("it is set up for tracing")
    record = trace(block, method, opened=("model",))
    calls = [node for node in record.nodes if node.op == "call"]
    rows: dict[Node, int] = {record.nodes[0]: -1} | {node: row for row, node in enumerate(calls)}

    def read(node: Node) -> Any:
        return tuple(map(rows.get, node.inputs)) if node.op == "list" else rows.get(node)

    seen = [(node.path, read(node.inputs[0])) for node in calls]
    names = block.get_submodule("model")._modules
    standard = [(("model", name), route(layers[i].f, i)) for i, name in enumerate(names)]
    if seen != standard or record.result is not calls[-1]:
        raise Refusal("its layer loop does not follow the layers' `f`")
    return LayerLoop.of
