"""Training on Ray. src/cluster decides what happens; this package places workers and makes its calls."""
