"""Linear layers in fewer bits."""
