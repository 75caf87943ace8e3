"""What the families that are built on Wan share."""
