"""Plays demonstrations to servers, and compares their actions with the demonstrated ones. Start with `evaluate.py`."""
