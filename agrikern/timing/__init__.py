"""The engine behind `agrikern bench`."""
