"""What a sample is. Datasets read rows by number and know nothing of order, ranks or threads.

`base.py` has the class that all datasets extend. The built-in ones are in `arrays`, `language_model`, `speech` and
`clicks`. The single files here are what they share, such as sources, collation and subsets.
"""
