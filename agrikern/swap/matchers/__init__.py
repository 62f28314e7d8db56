"""One matcher per kind of block.

A matcher takes a block and its plain forward. It returns None if the block does not look like its
kind, a Binder if it is proven to be one, and otherwise raises Refusal.
"""

from agrikern.swap.matchers import atrous, bifpn, criss_cross, gates, head, loop, wiring

# Proposed from the shapes of the parameters, and proven by running a copy.
PROBED = (head.match, gates.match, criss_cross.match, bifpn.match, atrous.match)
# Proven by tracing the forward alone, whatever the children are.
TRACED = (loop.match, wiring.match)
