"""The suite's test of `support.compile`: random functions, each held to its eager calls."""
