"""One module for each subcommand. Its docstring is the help text, and its `run` returns the exit status.

A command that Hydra parses has `run(arguments)`, and may have `help_text(arguments)`. The others have
`add_arguments(parser)` and `run(args)`.
"""
