"""What the commands that read files share: a quick start, and one message for a mistake."""

import re

import lightning  # noqa: F401 - first, or its log would hold on to one test's captured stream
import pytest
from support import numbered_h5
from support.processes import run_python

from batchloom import DataError
from batchloom.demos import clicks


def test_help_inspect_and_check_import_no_torch(tmp_path):
    numbered_h5(tmp_path / "a.h5", 10)
    clicks.write(tmp_path / "clicks", 1, 4, 4)
    (tmp_path / "text.txt").write_text("Some words. " * 50)
    script = """if True:
        import contextlib, runpy, sys
        helps = [[name, "--help"] for name in ("inspect", "check", "bench", "preview", "tokenize")]
        uses = [[name, source, "batch_size=2"] for name in ("inspect", "check") for source in sys.argv[1:]]
        for sys.argv[1:] in [["--help"], *helps, *uses]:
            try:
                runpy.run_module("batchloom", run_name="__main__")
            except SystemExit as stop:
                assert stop.code == 0, sys.argv
        assert "torch" not in sys.modules
    """
    sources = [tmp_path / name for name in ("a.h5", "clicks/train_*", "text.txt")]
    done = run_python("-c", script, *sources)
    assert all(f"batchloom.{kind}DataModule" in done.stdout for kind in ("HDF5", "ClickHistory", "LanguageModel"))


@pytest.mark.slow
def test_a_program_that_calls_inspect_still_gets_torchs_datasets():
    script = """if True:
        import contextlib, batchloom
        from batchloom.cli.main import main
        with contextlib.suppress(SystemExit):
            main(["inspect", "--help"])
        import torch
        assert issubclass(batchloom.ArrayDataset, torch.utils.data.Dataset)
    """
    assert run_python("-c", script).returncode == 0


@pytest.mark.parametrize(
    ("line", "words"),
    [
        *((f"{command} absent.h5", "absent.h5") for command in ("inspect", "check", "bench", "preview")),
        *((f"{command} a.h5 --fields x,z", "'z'") for command in ("inspect", "check", "bench", "preview")),
        *((f"{command} a.h5 batchsize=3", "'batch_size'?") for command in ("inspect", "check", "bench", "preview")),
        *((f"{command} a.h5 row_axis=last", "row_axis") for command in ("inspect", "check", "bench", "preview")),
        ("inspekt a.h5", "inspect"),
        ("inspect", "SOURCE"),
        ("inspect a.h5 --jsno", "--json?"),
        ("inspect a.h5 memory_limit=lots", "memory_limit"),
        ("inspect a.h5 fields=x,y", "[a,b]"),
        ("inspect a.h5 fields=[x", "syntax"),
        ("inspect a.h5 seq_len=3", "seq_len"),
        ("inspect window=3", "no source"),
        ("inspect junk.h5", "not an HDF5"),
        ("bench a.h5 --seconds 0", "--seconds"),
        ("bench a.h5 batch_size=-1", "batch_size"),
        ("bench a.h5 overfit=1", "overfit"),
        ("preview", "source"),
        ("preview a.h5 -o a.h5", ".png"),
        ("preview a.h5 -o absent/a.png", "folder"),
        ("preview a.h5 --keys y", "'x'"),
        ("preview a.h5 --fields y", "no image or curve"),
        ("preview a.h5 --split test", "`test`"),
        ("preview a.h5 transform={_target_:batchloom.transforms.RandomFlip,field:z}", "'z'"),
        ("preview a.h5 transform={_target_:batchloom.transforms.Flip}", "Flip"),
        ("preview datamodule=absent", "datamodule/absent"),
        ("preview datamodule.batchsize=3", "'datamodule.batch_size'?"),
        ("preview batch_size=3", "'datamodule.batch_size'?"),
        ("preview trainer.max_epoch=3", "'trainer.max_epochs'?"),
        ("preview trainer.profiler=simple", "+trainer.profiler"),
        ("preview datamodule.pin_memory=false", "Remove it"),
        ("preview +datamodule.batchsize=3", "'batch_size'?"),
    ],
)
def test_a_mistake_is_one_message(run, tmp_path, line, words):
    numbered_h5("a.h5", 5)
    (tmp_path / "junk.h5").write_text("junk")
    result = run(*line.split())
    assert (result.status, result.out) == (2, "")
    assert words in result.err
    assert "Traceback" not in result.err
    assert len(re.findall(r"(?m)^batchloom( \w+)?:", result.err)) == 1


def test_a_traceback_on_request(run):
    with pytest.raises(DataError, match="absent"):
        run("inspect", "absent.h5", "--traceback")
