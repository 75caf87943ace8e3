"""Recordings of sessions: writing them, reading them, and sending them to a server again."""
