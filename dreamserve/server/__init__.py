"""The robot socket and the HTTP routes."""
