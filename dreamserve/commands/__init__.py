"""A file for each command. Each imports heavy modules only as it runs, so that a typo fails at once."""
