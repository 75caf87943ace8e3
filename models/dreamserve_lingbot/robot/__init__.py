"""The robot, which no checkpoint describes."""
