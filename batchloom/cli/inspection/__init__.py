"""Looking at data, for `inspect`, `check`, `bench` and `preview`.

Each command takes the same first steps:

1. `data_spec` parses the command line into a `DataSpec`: a source, and options for its DataModule.
2. `survey` opens the files, and lists their arrays and faults in a `Survey`.
3. `suggestion` finds a config that opens, with the help of `guessing/`. (`check` needs none.)

Then `inspect` uses `report`, `check` uses `consistency` and `scanner`, `bench` uses `per_sample`, and `preview` uses
`drawing`.
"""
