"""What fits on a machine, and about how fast it would run. None of this needs the weights."""
