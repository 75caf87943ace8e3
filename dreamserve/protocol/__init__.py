"""Bytes to requests, and replies to bytes. Imports no torch."""
