"""Finds a model: its family, its files on the hub, and the folders that it uses at home."""
