"""The parity rule, the cases that it is applied to, and the first-use check on a GPU."""
