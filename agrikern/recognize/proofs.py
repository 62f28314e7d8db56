"""This process's table of proofs. Blocks share one if their forward reads the same from both."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from agrikern.program.guard import Guard
from agrikern.program.ir import Refusal
from agrikern.recognize import wiring
from agrikern.recognize.matchers import MATCHERS, gates
from agrikern.recognize.modules import Method, is_sealed, is_torch_class
from agrikern.recognize.probe import prove
from agrikern.recognize.proposal import Proposal, Proven
from agrikern.recognize.reads import Key, Reads, State
from agrikern.recognize.trace import trace
from agrikern.runtime.threads import in_fresh_thread

Matcher = Callable[[nn.Module, int | None], Iterator[Proposal]]

MAX_PROOFS = 256  # of one method and prover; the oldest goes first
MAX_READS = 16
ARITIES = (None, *range(1, 9))

# For a method and a way of proving it: each set of reads, and by their values a proof or a reason.
_proofs: dict[Key, list[tuple[Reads, dict[Key, Proven | str]]]] = {}
_lock = threading.Lock()


def recognize(block: nn.Module, method: Method, arity: int | None, guard: Guard) -> Proven:
    """What `method(block, x)` computes, for one map or a list of `arity`. Raises Refusal."""

    def by_tracing(reads: Reads) -> Proven:
        record = trace(block, method, arity, reads)
        return Proven(
            wiring.kind_of(record, block),
            partial(wiring.emit, record),
            only_wires=record.only_wires,
        )

    traced = _look_up(("trace", arity), block, method, guard, by_tracing)
    only_wires = isinstance(traced, Proven) and traced.only_wires
    reasons = []
    # Of the probed kinds, only CBAM is ever split into children that do all the work.
    for match in _matchers(block, (gates.match,) if only_wires else MATCHERS):
        for number, proposal in enumerate(match(block, arity)):
            if any(guard.has_hooks(part) for part in list(block.modules())[1:]):
                reasons.append("one of its parts has hooks")
                break
            prover = partial(prove, block, method, proposal)
            probed = _look_up((match, number, arity), block, method, guard, prover)
            if isinstance(probed, Proven):
                return probed
            reasons.append(probed)
    if isinstance(traced, str):
        raise Refusal(reasons[-1] if reasons else traced)
    return traced


def likely_arities(block: nn.Module) -> list[int | None]:
    """Whether a block is given one map or a list, and of how many, is only known at its call."""
    matchers = _matchers(block, MATCHERS)
    proposed = [n for n in ARITIES if any(next(match(block, n), None) for match in matchers)]
    return proposed or [None, 2, 3]


def _matchers(block: nn.Module, matchers: Sequence[Matcher]) -> Sequence[Matcher]:
    """None for PyTorch's own modules, or where lazy or scripted parts prevent a probe."""
    if is_torch_class(type(block)):
        return ()
    is_lazy = any(map(nn.parameter.is_lazy, (*block.parameters(), *block.buffers())))
    return () if is_lazy or any(map(is_sealed, list(block.modules())[1:])) else matchers


def _look_up(
    way: Key, block: nn.Module, method: Method, guard: Guard, prover: Callable[[Reads], Proven]
) -> Proven | str:
    name = (way, getattr(method, "__code__", method), type(block))
    with _lock:
        known = list(_proofs.setdefault(name, []))
    for reads, proofs in known:
        try:
            if (key := State(block, method, reads, guard).key) in proofs:
                return proofs[key]
        except Refusal:
            continue

    reads = Reads()
    result: Proven | str
    try:
        result = in_fresh_thread(partial(_apart, prover, reads))
    except Refusal as refusal:
        result = str(refusal)
    try:
        key = State(block, method, reads, guard).key
    except Refusal as refusal:
        return result if isinstance(result, str) else str(refusal)
    with _lock:
        entries = _proofs[name]
        proofs = next((proofs for other, proofs in entries if other.is_like(reads)), {})
        if not proofs:
            entries[:] = [(reads, proofs), *entries[: MAX_READS - 1]]
        if len(proofs) >= MAX_PROOFS:
            del proofs[next(iter(proofs))]
        proofs[key] = result
    return result


def _apart(prover: Callable[[Reads], Any], reads: Reads) -> Any:
    with torch.random.fork_rng(devices=[]):
        return prover(reads)
