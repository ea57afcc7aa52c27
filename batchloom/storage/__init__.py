"""The only code that touches the bytes of files, local or remote. Start with `protocol.py` and `store.py`."""
