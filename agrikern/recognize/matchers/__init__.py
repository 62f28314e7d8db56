"""One matcher per kind of block that computes with tensors.

A matcher takes a block, and the length of the list that it is given, or None for one map. From the
shapes of the block's parameters it yields proposals, which `probe.py` then proves or refutes.
"""

from agrikern.recognize.matchers import (
    anchor_free,
    atrous,
    bifpn,
    botnet,
    coordinate,
    criss_cross,
    eca,
    evc,
    gates,
    head,
    hornet,
    nam,
    simam,
)

MATCHERS = (
    head.match,
    anchor_free.match,
    gates.match,
    eca.match,
    coordinate.match,
    criss_cross.match,
    bifpn.match,
    atrous.match,
    nam.match,
    simam.match,
    botnet.match,
    hornet.match_conv,
    hornet.match_block,
    evc.match_encoding,
    evc.match_center,
    evc.match_mlp,
)
