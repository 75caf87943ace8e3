"""Sessions, the queue, the KV pool and the device. Imports no web framework."""
