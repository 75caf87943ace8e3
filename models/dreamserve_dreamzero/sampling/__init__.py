"""From noise to actions: the schedule, the solver and guidance."""
