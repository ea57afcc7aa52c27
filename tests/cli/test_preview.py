"""`batchloom preview`, judged by the pixels of its picture."""

import numpy as np
import pytest
from PIL import Image
from support import numbered_h5, write_h5

RED = (255, 0, 0)
BLUE = (0, 0, 255)
CURVE_COLOUR = (31, 119, 180)
NAN_COLOUR = (255, 0, 255)


def columns_of(colour):
    """The columns of the preview that have much of this colour."""
    return np.flatnonzero((np.asarray(Image.open("preview.png")) == colour).all(2).sum(0) > 50)


@pytest.mark.parametrize("channels_last", [False, True])
def test_preview_shows_colours_and_transforms(run, channels_last):
    x = np.zeros((1, 3, 8, 8), "u1")
    x[:, 0, :, :2] = x[:, 2, :, 6:] = 255  # red on the left, blue on the right
    write_h5("a.h5", x=np.moveaxis(x, 1, 3) if channels_last else x)
    assert run("preview", "a.h5").status == 0
    assert columns_of(RED).max() < columns_of(BLUE).min()
    # The last axis is the width, or else the channels: either way the colours change sides.
    run("preview", "a.h5", "transform={_target_:batchloom.transforms.RandomFlip,field:x,p:1,axis:2}", "as_tuple=[x]")
    assert columns_of(RED).min() > columns_of(BLUE).max()


def test_preview_keeps_a_spike_and_marks_a_nan_in_a_long_curve(run):
    x = np.zeros((1, 100_000))
    x[0, [25_000, 75_000]] = 1, np.nan
    run("preview", write_h5("a.h5", x=x))
    assert abs(columns_of(CURVE_COLOUR).mean() - 78) <= 1
    assert abs(columns_of(NAN_COLOUR).mean() - 217) <= 1


@pytest.mark.parametrize(
    "shape", [(2,), (2, 2), (1, 9, 9), (2, 50), (5, 9, 9), (9, 9, 2), (2, 3, 2, 4), (900, 7)], ids=str
)
@pytest.mark.parametrize("dtype", ["?", "c8"])
def test_preview_draws_any_shape(run, shape, dtype):
    assert run("preview", write_h5("a.h5", x=np.ones((2, *shape), dtype), name=["é", "\x1b"])).status == 0
    assert Image.open("preview.png").format == "PNG"


def test_preview_takes_configs(run, tmp_path):
    assert "'x' of 16 samples" in run("preview", "datamodule=digits", "--split", "val").out
    (tmp_path / "conf" / "datamodule").mkdir(parents=True)
    (tmp_path / "conf/datamodule/mine.yaml").write_text(run("inspect", numbered_h5("a.h5", 5), "--yaml").out)
    assert "'x' of 5 samples" in run("preview", "--config-dir", "conf", "datamodule=mine").out
    alone = run("preview", "--config-dir", "conf/datamodule", "--config-name", "mine", "+batch_size=2")
    assert "of 2 samples" in alone.out


@pytest.mark.parametrize("options", [[], ["transform=null"]], ids=["transformed", "as_stored"])
def test_preview_draws_encoded_images_as_pictures(run, options):
    Image.new("RGB", (9, 9), RED).save("red.png")
    run("preview", write_h5("a.h5", x=[np.fromfile("red.png", "u1")]), *options)
    assert len(columns_of(RED)) > 100


def test_preview_prints_tokens_as_text_and_marks_what_is_learnt(run, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"q": "Which\\u001b colour?", "a": "Teal."}\n' * 20)
    run("tokenize", "a.jsonl", "--tokenizer", "bytes", "--prompt-key", "q", "--response-key", "a")
    assert "Which\\x1b colour?«Teal." in run("preview", "a.h5").out
