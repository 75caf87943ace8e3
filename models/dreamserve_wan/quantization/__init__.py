"""Linear layers in fewer bits. A family calls `quantize_linears`, `tune_linears`, and then fills each `weight_slot`."""
