"""What happens to samples once they are read: first the sample stage, then the batch stage."""
