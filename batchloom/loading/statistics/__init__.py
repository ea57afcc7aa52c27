"""Measuring the mean and standard deviation that `Normalize` needs on the training data."""
