"""Writing token files from text, for `batchloom tokenize`.

`text` and `records` read the input, and `encoders` and `chats` turn it into ids. `documents` writes those as one run,
and `examples` as whole examples with a mask. `token_file` has what the two writers share.
"""

from batchloom.tokenizing.documents import text_files, write_tokens
from batchloom.tokenizing.examples import ExampleKeys, write_examples
from batchloom.tokenizing.token_file import TokenFileSummary

__all__ = ["ExampleKeys", "TokenFileSummary", "text_files", "write_examples", "write_tokens"]
