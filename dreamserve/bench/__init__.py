"""`dreamserve bench`. Every time here is measured in the run that reports it; only FLOPs are counted."""
