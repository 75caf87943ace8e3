"""The networks, and how their passes run."""
