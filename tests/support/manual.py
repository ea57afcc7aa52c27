"""Follows a page of the manual from top to bottom, as a reader would, in the working folder.

| On the page                                  | What happens                                                    |
|----------------------------------------------|-----------------------------------------------------------------|
| A block after "... as `PATH`:"               | It is saved. A datamodule config must then give a batch         |
| A `python` block                             | It is executed. All blocks of a page share their variables      |
| A `sh` block                                 | Each `batchloom` command in it is run, and must succeed         |
| A `console` block                            | The same for its `$` line, and the rest must be in the output   |
| `<!-- not run -->` before a block            | It is skipped                                                   |
| `<!-- slow -->`                              | Only `make test-slow` runs it. Another note may follow a `;`    |
| `<!-- exits with N -->`                      | The commands must end with that status                          |
| `<!-- test adds to train: OVERRIDES -->`     | `batchloom train` gets them too, to keep the test short         |
"""

import contextlib
import io
import logging
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

from batchloom.cli.main import main
from support import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]

_BLOCK = re.compile(
    r"(?:as\s`(?P<path>[^`\n]+)`:\n\n)?"
    r"(?:^<!-- (?P<note>[^\n]*) -->\n)?"
    r"^```(?P<language>[^\n]*)\n(?P<text>.*?)^```$",
    re.DOTALL | re.MULTILINE,
)


@dataclass
class Block:
    """A fenced block of a page, with the comment before it and the path to save it under, if it has them."""

    language: str
    text: str
    note: str
    path: str | None
    line: int

    @property
    def runs(self):
        if self.note == "not run":
            return False
        return bool(self.path or self.language == "python" or self.commands)

    @property
    def slow(self):
        return self.note.startswith("slow")

    @property
    def commands(self):
        """The arguments of each `batchloom` command."""
        if self.language not in ("sh", "console"):
            return []
        lines = self.text.replace("\\\n", "").splitlines()
        if self.language == "console":
            lines = [lines[0].removeprefix("$ ")]
        lines = [os.path.expandvars(line) for line in lines if line.startswith("batchloom ")]
        return [shlex.split(line, comments=True)[1:] for line in lines]

    def note_after(self, prefix, default=""):
        return self.note.split(prefix)[1] if prefix in self.note else default


def name_of(page):
    """Such as `recipes/speech` or `README`."""
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def blocks_of(page):
    source = page.read_text()
    return [
        Block(
            language=match["language"],
            text=match["text"],
            note=match["note"] or "",
            path=match["path"],
            line=source.count("\n", 0, match.start("text")) + 1,
        )
        for match in _BLOCK.finditer(source)
    ]


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def follow(page, variables, include_slow):
    """Run the page's blocks in order. `variables` are those that it takes for granted, such as the reader's model."""
    namespace = {"__name__": "__main__", **variables}
    for block in blocks_of(page):
        if not block.runs or (block.slow and not include_slow):
            continue
        if block.path:
            _save(block)
        elif block.language == "python":
            # The blank lines make a traceback point to the right line of the page.
            code = "\n" * (block.line - 1) + block.text
            exec(compile(code, str(page), "exec"), namespace)
        else:
            _run_commands(block)


def _save(block):
    path = Path(block.path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(block.text)
    if path.parent == Path("conf/datamodule"):
        _read_first_batch(path.stem)


def _read_first_batch(config_name):
    with initialize_config_dir(os.path.abspath("conf"), version_base="1.3"):
        config = compose(overrides=["hydra.searchpath=[pkg://batchloom.conf]", f"+datamodule={config_name}"])
    data = instantiate(config.datamodule)
    assert next(iter(data.train_dataloader()))
    data.teardown("fit")


def _run_commands(block):
    expected_status = int(block.note_after("exits with ", default="0"))
    for arguments in block.commands:
        if arguments[0] == "train":
            arguments += block.note_after("test adds to train: ").split()
        status, output = run_command(arguments)
        assert status == expected_status, f"line {block.line}: {output}"
        if block.language == "console":
            assert_shown_in(output, block.text.splitlines()[1:])


def run_command(arguments):
    """The exit status of `batchloom ARGUMENTS`, and all that it printed and logged."""
    if "trainer=ddp" in arguments:  # Lightning starts the other ranks by repeating the command line
        command = [sys.executable, "-m", "batchloom", *arguments]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        return done.returncode, done.stdout

    output = io.StringIO()
    logger = logging.getLogger("lightning.pytorch")
    logger.setLevel(logging.INFO)
    handler = logging.StreamHandler(output)
    logger.addHandler(handler)
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            status = main(arguments)
    except SystemExit as stop:  # as after `--help`
        status = stop.code
    finally:
        logger.removeHandler(handler)
    return status, output.getvalue()


def assert_shown_in(output, shown_lines):
    """`...` stands for any text. Decimal numbers may differ, since losses and compressed sizes depend on versions."""
    position = 0
    for line in shown_lines:
        pieces = [re.escape(_loosened(piece)) for piece in line.split("...")]
        match = re.compile(".*".join(pieces)).search(_loosened(output), position)
        assert match, f"The page shows\n{line}\nbut the output is\n{output}"
        position = match.start()


def _loosened(text):
    text = re.sub(r"\d+(\.\d+)?e-\d+|\d+\.\d+|\d+(?=KiB)|(?<=accuracy )1\b", "NUMBER", text)
    return re.sub(r" +", " ", text)
