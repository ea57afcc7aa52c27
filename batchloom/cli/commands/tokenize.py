"""Turn text, JSON, Parquet or Arrow into a token file with `train`, `val` and `test` splits and its vocabulary.

batchloom tokenize input.txt
batchloom tokenize 'pages/*.jsonl.gz' -o pages.h5 --tokenizer distilbert/distilgpt2 --val 0.01 --test 0
batchloom tokenize pairs.jsonl --tokenizer distilbert/distilgpt2 --prompt-key question --response-key answer
batchloom tokenize chats.parquet --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import glob
import os
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchloom.cli.text import printable

if TYPE_CHECKING:
    from batchloom.tokenizing import TokenFileSummary

_DEFAULT_SEQ_LEN = 128  # of the config `language_model`
_MISLEADING_SUFFIXES = (".npy", ".npz", ".bin")
_PATH_THAT_NEEDS_NO_QUOTES = re.compile(r"[A-Za-z0-9_./-]*\.(h5|hdf5)")
_KEY_FLAGS = {
    "--key": "the key of each document (default: `text`, or else the usual keys of pairs and chats)",
    "--prompt-key": "with --response-key: write whole examples, and mask their prompts",
    "--response-key": "the key of the text to learn, which follows the prompt directly",
    "--messages-key": "write chats by the tokenizer's template, to learn the assistant's turns",
}


class _StoreOnce(argparse.Action):
    """argparse would keep the last of several values, and drop the text under the others."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if getattr(args, self.dest) not in (None, value):
            parser.error(f"{flag} is given twice, and only one key is read. Keep one")
        setattr(args, self.dest, value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", nargs="+", help="files, globs or folders of text, JSON, Parquet or Arrow")
    parser.add_argument("-o", "--output", help="the HDF5 file to write (default: a lone input's name with .h5)")
    parser.add_argument(
        "--tokenizer",
        default="chars",
        help="chars (the default), bytes, a model on the Hugging Face Hub, or a tokenizer.json or its folder",
    )
    parser.add_argument("--val", type=float, default=0.1, help="the fraction for validation (default: 0.1)")
    parser.add_argument("--test", type=float, default=0.1, help="the fraction for testing (default: 0.1)")
    parser.add_argument("--encoding", default="utf-8", help="of text with no byte-order mark (default: utf-8)")
    for flag, meaning in _KEY_FLAGS.items():
        parser.add_argument(flag, action=_StoreOnce, help=meaning)
    parser.add_argument("--eos-token", help="the tokenizer's token that ends each document (default: from its config)")
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def run(args: argparse.Namespace) -> int:
    from batchloom.storage.writing import atomically
    from batchloom.tokenizing import ExampleKeys, text_files, usual_keys, write_examples, write_tokens

    example_keys = None
    if args.prompt_key is not None or args.response_key is not None or args.messages_key is not None:
        example_keys = ExampleKeys(args.prompt_key, args.response_key, args.messages_key)
        if args.key is not None:
            raise ValueError("--key reads plain documents, not pairs or chats. Leave it out.")
    files = text_files(args.text)
    output = _output_path(args, files)
    if example_keys is None and args.key is None:
        example_keys = usual_keys(files, args.tokenizer, args.encoding, may_be_documents=True)

    options = {name: getattr(args, name) for name in ("val", "test", "encoding", "eos_token", "quiet")}
    with atomically(output) as temporary:
        if example_keys is None:
            written = write_tokens(files, temporary, args.tokenizer, key=args.key, **options)
        else:
            written = write_examples(files, temporary, args.tokenizer, example_keys, **options)

    for note in written.notes:
        print(printable(note), file=sys.stderr)
    print(f"Wrote {output}. {_summary(written)}. To train on it:")
    print("  batchloom train datamodule=language_model", *_train_overrides(written, output))
    return 0


def _output_path(args: argparse.Namespace, files: list[str]) -> Path:
    """The file to write. It is never an input, and replaces another file only with `--force`."""
    from batchloom.tokenizing.inputs import without_compression_suffix

    if args.output is None and (len(files) > 1 or not os.path.isfile(files[0])):
        raise ValueError("Name the token file to write, with -o tokens.h5.")
    if args.output:
        output = Path(args.output).expanduser()
    else:
        output = Path(without_compression_suffix(files[0])).with_suffix(".h5").expanduser()

    if output.suffix.lower() in _MISLEADING_SUFFIXES:
        raise ValueError(f"The token file is HDF5, so {output.name} would mislead. Name it {output.stem}.h5.")
    if output.exists():
        if not output.is_file() or any(output.samefile(file) for file in files):
            raise ValueError(f"{output} is an input, or no plain file. Name another with -o.")
        if not args.force:
            raise ValueError(f"{output} exists. Add --force to replace it, or name another with -o.")
    return output


def _summary(written: "TokenFileSummary") -> str:
    summary = f"Tokens: {_format_counts(written.tokens)}; vocab_size={written.vocab_size}"
    if written.eos_token_id is not None:
        summary += f", eos_token_id={written.eos_token_id}"
    if written.examples is not None:
        examples = f"Examples: {_format_counts(written.examples)}; the longest has {written.longest:,} tokens."
        summary = f"{examples} {summary}"
    return summary


def _format_counts(counts_by_split: dict[str, int]) -> str:
    return ", ".join(f"{split} {count:,}" for split, count in counts_by_split.items())


def _train_overrides(written: "TokenFileSummary", output: Path) -> list[str]:
    """The overrides with which `batchloom train` would train on the new file."""
    # A sample of `seq_len` inputs takes one token more, as its last target.
    longest_seq_lens = {split: count - 1 for split, count in written.tokens.items() if count > 1}
    paths = [_path_override(f"datamodule.{split}", output) for split in longest_seq_lens]

    if written.examples is not None:
        seq_len = max(_DEFAULT_SEQ_LEN, written.longest - 1)
        options = ["datamodule.examples=pack", f"datamodule.seq_len={seq_len}"]
        return ["model=transformer", *options, *paths]

    seq_len = min(longest_seq_lens.values(), default=_DEFAULT_SEQ_LEN)
    options = [f"datamodule.seq_len={seq_len}"] if seq_len < _DEFAULT_SEQ_LEN else []
    return ["model=lstm", *options, *paths]


def _path_override(key: str, path: Path) -> str:
    """`key=path`, quoted so that the shell, Hydra and then a DataModule each leave the path as it is."""
    from hydra.core.override_parser.types import Quote, QuotedString  # slow to import

    text = str(path)
    if "${" in text or "{split}" in text:
        # No escape survives both Hydra and a source. A pattern that matches only this file needs none.
        text = glob.escape(text).replace("{", "[{]")
    if text.startswith("~") or text == "???":  # a home folder, or Hydra's missing value
        text = os.path.join(os.curdir, text)
    if not _PATH_THAT_NEEDS_NO_QUOTES.fullmatch(text):
        text = QuotedString(text, Quote.double).with_quotes()
    return shlex.quote(f"{key}={text}")
