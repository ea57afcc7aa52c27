"""Choosing the device that batches go to, and copying them there."""
