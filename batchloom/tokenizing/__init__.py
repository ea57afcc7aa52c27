"""Writing token files from text, for `batchloom tokenize`.

`inputs` reads text, `records` the objects and rows in a file, and `layouts` the pair or chat in a record. `encoders`
turns text into ids. `rendering` checks what a template makes of a chat, and `chats` finds its answers. `token_file`
writes the ids.
"""

from batchloom.tokenizing.layouts import ExampleKeys
from batchloom.tokenizing.token_file import TokenFileSummary, text_files, usual_keys, write_examples, write_tokens

__all__ = ["ExampleKeys", "TokenFileSummary", "text_files", "usual_keys", "write_examples", "write_tokens"]
