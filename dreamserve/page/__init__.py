"""The page at /ui: what it keeps of a running server, and what it reads from recordings."""
