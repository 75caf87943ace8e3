"""The Engine, which is the one way to run a step, and the queue and the worker behind it."""
