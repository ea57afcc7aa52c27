"""Writing token files from text, for `batchloom tokenize`.

`inputs` reads the text, `encoders` and `chats` turn it into ids, and `token_file` writes those.
"""

from batchloom.tokenizing.token_file import ExampleKeys, TokenFileSummary, text_files, write_examples, write_tokens

__all__ = ["ExampleKeys", "TokenFileSummary", "text_files", "write_examples", "write_tokens"]
