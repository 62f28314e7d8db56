"""One matcher per kind of block.

A matcher takes a block and its plain forward. It returns None if the block does not look like its
kind, a Binder if it is proven to be one, and otherwise raises Refusal.
"""

from agrikern.swap.matchers import (
    atrous,
    bifpn,
    botnet,
    criss_cross,
    evc,
    gates,
    head,
    hornet,
    loop,
    nam,
    simam,
    wiring,
)

# Proposed from the shapes of the parameters, and proven by running a copy.
PROBED = (
    head.match,
    gates.match,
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
# Proven by tracing the forward alone, whatever the children are.
TRACED = (loop.match, wiring.match)
