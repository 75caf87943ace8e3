"""Checks that take minutes or measure time. Each is a command: `make check-NAME`."""
