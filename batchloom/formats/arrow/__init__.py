"""Parquet and Arrow files, which pyarrow decodes. It is optional, so each function imports it for itself.

`parquet` and `ipc` find the groups of rows in a file, `columns` makes arrays of them, and `container` names those.
"""
