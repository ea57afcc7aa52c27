"""Turn text or JSON Lines into a token file with `train`, `val` and `test` splits and its vocabulary.

batchloom tokenize input.txt
batchloom tokenize 'pages/*.jsonl.gz' -o pages.h5 --tokenizer distilbert/distilgpt2 --val 0.01 --test 0
"""

import argparse
import os
import shlex
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", nargs="+", help="files, globs or folders of text or JSON Lines; gzip is unpacked")
    parser.add_argument("-o", "--output", help="the HDF5 file to write (default: a lone input's name with .h5)")
    parser.add_argument(
        "--tokenizer",
        default="chars",
        help="chars (the default), bytes, a model on the Hugging Face Hub, or a tokenizer.json or its folder",
    )
    parser.add_argument("--val", type=float, default=0.1, help="the fraction for validation (default: 0.1)")
    parser.add_argument("--test", type=float, default=0.1, help="the fraction for testing (default: 0.1)")
    parser.add_argument("--encoding", default="utf-8", help="of text with no byte-order mark (default: utf-8)")
    parser.add_argument("--key", help="read JSON Lines and take this key (default: `text`, in .jsonl and .json files)")
    parser.add_argument("--eos-token", help="the tokenizer's token that ends each document (default: from its config)")
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def run(args: argparse.Namespace) -> int:
    from batchloom.datasets.language_model.tokenizing import text_files, write_tokens
    from batchloom.io.writing import atomically

    files = text_files(args.text)
    output = _output(args, files)
    options = {name: getattr(args, name) for name in ("val", "test", "encoding", "key", "eos_token", "quiet")}
    with atomically(output) as temporary:
        written = write_tokens(files, temporary, args.tokenizer, **options)
    counts = ", ".join(f"{split} {count:,}" for split, count in written.tokens.items())
    ends = "" if written.eos_token_id is None else f", eos_token_id={written.eos_token_id}"
    splits = (shlex.quote(f"datamodule.{split}={output}") for split, count in written.tokens.items() if count)
    print(f"Wrote {output}. Tokens: {counts}; vocab_size={written.vocab_size}{ends}. To train on it:")
    print("  batchloom train datamodule=language_model model=lstm", *splits)
    return 0


def _output(args: argparse.Namespace, files: list[str]) -> Path:
    if args.output is None and (len(files) > 1 or not os.path.isfile(files[0])):
        raise ValueError("Name the token file to write, with -o tokens.h5.")
    output = Path(args.output or Path(files[0].removesuffix(".gz")).with_suffix(".h5")).expanduser()
    if output.suffix.lower() in (".npy", ".npz", ".bin"):
        raise ValueError(f"The token file is HDF5, so {output.name} would mislead. Name it {output.stem}.h5.")
    if output.exists():
        if not output.is_file() or any(output.samefile(file) for file in files):
            raise ValueError(f"{output} is an input, or no plain file. Name another with -o.")
        if not args.force:
            raise ValueError(f"{output} exists. Add --force to replace it, or name another with -o.")
    return output
