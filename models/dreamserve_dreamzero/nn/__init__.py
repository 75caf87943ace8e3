"""The networks, and what makes them fast: attention kernels, compilation and quantisation."""
