"""Reading a checkpoint: its settings, sizes and tensors, all checked before a weight is loaded."""
