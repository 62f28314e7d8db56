"""One matcher per kind of block.

A matcher takes a block and its plain forward. It returns None if the block does not look like its
kind, a Binder if it is proven to be one, and otherwise raises Refusal.
"""

from agrikern.swap.matchers import head, loop, wiring

MATCHERS = (loop.match, head.match, wiring.match)
