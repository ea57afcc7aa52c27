"""Which rows, in which order, with which random draws: pure functions of integers."""
