"""A module in, nodes out: proves what a block computes, and notes what the proof depends on."""
