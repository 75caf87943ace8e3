"""`dreamserve bench`. Every time here is measured in the run that reports it, but for the one called an estimate."""
