"""Backend choice, native loading, kernel launch and the checks that guard them."""
