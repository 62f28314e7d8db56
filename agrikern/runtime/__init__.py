"""Backend choice, native loading and kernel launch."""
