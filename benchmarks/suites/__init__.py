"""One module for each suite. Its `run(bench)` yields the rows."""
