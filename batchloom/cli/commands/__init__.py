"""One module for each subcommand, with `add_arguments(parser)` and `run(args)`, which returns the exit status.

A module's docstring is the help text of its command.
"""
