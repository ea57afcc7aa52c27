"""The only code that touches the bytes of files."""
