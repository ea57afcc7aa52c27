"""Writing predictions to a file."""
