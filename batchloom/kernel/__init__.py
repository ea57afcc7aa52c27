"""The inner loops, which Numba compiles on first use and which run without the GIL."""
