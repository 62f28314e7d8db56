"""Turns a trace into nodes, and names the kind of block that it shows."""

from typing import Any

import torch
from torch import Tensor, nn

from agrikern.ops.conv.arguments import Source
from agrikern.program.ir import Refusal, Value, leaves
from agrikern.program.nodes import Add, Concat, Opaque, Split
from agrikern.program.traced import Check, Query
from agrikern.recognize.functional import Emitter
from agrikern.recognize.modules import has_layer_loop
from agrikern.recognize.scope import Scope
from agrikern.recognize.trace import Event, Trace


def emit(trace: Trace, scope: Scope, x: Any) -> Any:
    held: dict[int, Any] = dict(enumerate(x if type(x) in (list, tuple) else [x]))

    def value(tokens: Any) -> Any:
        return held[tokens] if isinstance(tokens, int) else type(tokens)(map(value, tokens))

    emitter = Emitter(scope)
    for event in trace.events:
        given = value(event.inputs)
        if event.op == "weight":
            held[event.outputs[0]] = scope.weight(event.detail)
            continue
        if event.op == "function":
            results = emitter.emit(event.detail, given, len(event.outputs))
            held.update(zip(event.outputs, results, strict=True))
            continue
        if event.op == "call":
            held[event.outputs[0]] = scope.call(event.detail, given)
            continue
        if not all(
            isinstance(x, Value) for x in (given if type(event.inputs) is list else [given])
        ):
            raise Refusal("its forward computes with a list")
        if event.op in ("query", "check"):
            op = (Query if event.op == "query" else Check)(event.detail, tuple(given))
            results = scope.add_several(op, count=max(len(event.outputs), 1))
            held.update(zip(event.outputs, results, strict=False))
        elif event.op == "add_":
            target, term = given
            in_place = Opaque(Tensor.add_, (target, term))
            scope.overwrite(target, Add(target, term, keeps_dtype=True), in_place)
        elif event.op == "split":
            parts = scope.add_several(Split(given, event.detail), count=len(event.outputs))
            held.update(zip(event.outputs, parts, strict=True))
        elif event.op == "copy":  # 0 + x, which need not be written if nothing else can see x
            is_alone = list(held.values()).count(given) == trace.reads_of(event.inputs) == 1
            is_private = (
                is_alone and event.inputs >= trace.input_count and not scope.is_shared(given)
            )
            held[event.outputs[0]] = given if is_private else scope.torch(torch.clone, given)
        elif event.op == "add":
            held[event.outputs[0]] = scope.add(Add(*given))
        elif len(given) == 1:
            held[event.outputs[0]] = scope.torch(torch.clone, *given)
        else:
            held[event.outputs[0]] = scope.add(Concat(list(map(Source, given))))
    emitter.finish()
    return value(trace.result)


def kind_of(trace: Trace, block: nn.Module) -> str | None:
    """None for a block that is named after what its nodes come to."""
    if has_layer_loop(block):
        return "layer_loop"
    if not trace.only_wires:
        return None
    producers = {token: event for event in trace.events for token in event.outputs}
    cats = [event for event in trace.events if event.op == "cat"]
    sums = [event for event in trace.events if event.op in ("add", "add_")]

    def is_call_of(token: int, cls: type) -> bool:
        event = producers.get(token)
        return bool(
            event and event.op == "call" and isinstance(block.get_submodule(event.detail), cls)
        )

    def is_pyramid(cat: Event) -> bool:
        return all(is_call_of(token, nn.MaxPool2d) for token in cat.inputs[1:])

    if any(event.op == "split" for event in trace.events):
        return "graph"
    if len(cats) == len(trace.events) == 1:
        return "concat"
    if any(map(is_pyramid, cats)):
        return "pyramid" if len(cats) == 1 else "csp_pyramid"
    if len(cats) == 1 and len(cats[0].inputs) == 2:
        kept, cheap = cats[0].inputs
        if cheap in producers and producers[cheap].inputs == kept:
            return "ghost"
    if any(trace.reads_of(token) > 1 for cat in cats for token in cat.inputs if token in producers):
        return "graph"
    if cats:
        return "csp"
    terms = list(leaves([event.inputs for event in sums]))
    if any(token not in producers or is_call_of(token, nn.Identity) for token in terms):
        return "residual"
    return "branch_sum" if sums else None
