"""Guessing which arrays of a file are its samples, when the command line does not say.

`ranking` collects the guesses of `by_format`, `by_groups` and `by_shapes`, the likeliest first. Each is a
`FieldsGuess`.
"""
