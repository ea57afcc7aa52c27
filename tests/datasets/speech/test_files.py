"""Reading `dataset.cfg` and its recordings, and what is said when they are wrong."""

import io
import json
import sys

import h5py
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from support import PUBLIC_DATA, needs_public_data, open_files
from support import speech as audio
from support.speech import PLAIN, SMALL, SR, corpus, encoded, epoch, hiss, tone, write_audio, write_config

from batchloom import DataError, Loader, SpeechDataModule, SpeechDataset
from batchloom.datasets.speech.clips import opened_clip
from batchloom.reading.engine import open_container
from batchloom.storage.store import Store


def assert_parts_match_whole(path, role, codec, parts=12):
    rng = np.random.default_rng(0)
    with h5py.File(path) as file, open_container(str(path)) as container, Store() as files:
        for name, stored in file[role].items():
            if codec == "pcm":
                whole = np.atleast_2d(stored[:])[0] / (32767 if stored.dtype.kind == "i" else 1)
            else:
                whole = soundfile.read(io.BytesIO(stored[:].tobytes()), always_2d=True)[0][:, 0]
                whole = np.clip(whole * 32768, -32768, 32767) / 32767
            last = len(whole) - 2000
            for start in [0, 1, last - 1500, last - 700, last, *rng.integers(0, last, parts).tolist()]:
                with opened_clip(container.array(f"{role}/{name}"), codec, files) as clip:
                    assert clip.length == len(whole)
                    assert_allclose(clip.read(start, start + 2000), whole[start : start + 2000], rtol=0, atol=1e-7)


@pytest.mark.parametrize("options", [None, {"compression": "gzip"}, {"compression": "lzf"}], ids=str)
@pytest.mark.parametrize("codec", ["pcm", "flac", "vorbis"])
def test_any_part_of_a_clip_is_that_of_the_whole(tmp_path, codec, options):
    stereo = np.stack([hiss(6) * 10, hiss(6, seed=1)])
    clips = [stereo, hiss(0.3), tone(85, 31.25, level=9000)]  # Vorbis's last page is long for the tone
    clips = [*clips, stereo / 4e4, stereo.astype(">i2")] if codec == "pcm" else [encoded(c, codec) for c in clips]
    write_audio(tmp_path / "a.hdf5", "noise", clips, options)
    assert_parts_match_whole(tmp_path / "a.hdf5", "noise", codec)


@needs_public_data
@pytest.mark.parametrize("codec", ["pcm", "flac", "vorbis"])
def test_parts_of_real_clips(codec):
    assert_parts_match_whole(PUBLIC_DATA / "speech" / f"noise_{codec}.hdf5", "noise", codec, parts=60)


@pytest.mark.parametrize("codec", ["pcm", "flac", "vorbis"])
def test_a_short_sample_reads_little_of_a_long_clip(tmp_path, codec):
    clip = hiss(300) if codec != "vorbis" else hiss(40)
    stored = clip if codec == "pcm" else encoded(clip, codec)
    config = corpus(tmp_path, [stored], factor=4, codec=codec)
    loader = Loader(SpeechDataset(config, **PLAIN))
    list(loader)
    assert loader.stats()["bytes_decoded"] / 4 < clip.nbytes / 10
    assert codec == "vorbis" or loader.stats()["bytes_read"] / 4 < stored.nbytes / 10


def test_the_stored_dtype_wins_over_the_attribute(tmp_path):
    values = tone(440, 0.25) / np.float32(32767)
    samples = epoch(corpus(tmp_path, [values], dtype="int16"), **PLAIN, gains=[0], snrs=[40])
    assert_array_equal(samples["speech"][0, 0], values)


@pytest.mark.parametrize(
    ("rate", "attributes", "fallbacks", "max_freq"),
    [
        pytest.param(44100, {"sr": 44100}, [], 8000, id="higher_rate"),
        pytest.param(8000, {"sr": 8000, "max_freq": 0}, [48000], 4000, id="attribute_over_fallback"),
        pytest.param(8000, {"sr": None}, [8000, 3000], 3000, id="fallbacks"),
        pytest.param(
            8000,
            {"sr": np.array([8000.0]), "max_freq": 2000, "codec": np.bytes_("PCM")},
            [None, 3000],
            2000,
            id="odd_attribute_types",
        ),
        pytest.param(SR, {"sr": None}, [], 8000, id="no_rate"),
        pytest.param(8000, {"sr": None, "codec": "flac"}, [], 4000, id="rate_of_the_stream"),
    ],
)
def test_sample_rates_and_bandwidth(tmp_path, rate, attributes, fallbacks, max_freq):
    clip = tone(440, sr=rate)
    corpus(tmp_path, [encoded(clip, "flac", rate) if attributes.get("codec") == "flac" else clip], **attributes)
    samples = epoch(write_config(tmp_path, ["speech.hdf5", 4, *fallbacks], ["noise.hdf5"]), **PLAIN)
    assert audio.pitches(samples["speech"]).tolist() == [440] * 4
    assert samples["max_freq"].tolist() == [max_freq] * 4
    assert audio.share_above(samples["noise"], max_freq).max() < 1e-6
    assert audio.share_above(samples["noise"], 0.8 * max_freq).min() > 0.05
    assert_allclose(audio.ratio_db(samples["speech"], samples["noise"]), samples["snr"], atol=0.01)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("\n", "\r\n").encode() + b"\r\n\x1a",
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace('"speech.hdf5"', '".\\\\speech.hdf5"').encode(),
    ],
    ids=["bom", "utf16", "utf16_without_bom", "utf32", "dos", "mac", "backslash"],
)
def test_configs_as_editors_save_them(tmp_path, saved):
    config = corpus(tmp_path)
    expected = epoch(config, **PLAIN)
    config.write_bytes(saved(config.read_text()))
    audio.assert_same(epoch(config, **PLAIN), expected)


def test_data_dir_and_relative_paths(tmp_path, monkeypatch):
    (tmp_path / "audio").mkdir()
    corpus(tmp_path / "audio").rename(tmp_path / "moved.cfg")
    monkeypatch.chdir(tmp_path)
    data = SpeechDataModule("moved.cfg", "audio", **SMALL)
    monkeypatch.chdir("audio")
    assert len(audio.together(data.val_dataloader())["snr"]) == 8
    assert sorted(path.name for path in tmp_path.iterdir()) == ["audio", "moved.cfg"]
    assert not open_files(tmp_path)


def splits(*entries):
    return json.dumps(dict.fromkeys(("train", "valid", "test"), entries))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("", "is empty", id="empty"),
        pytest.param(
            '{\n"train": [],\n}', r"line \d, column \d+: it is not JSON.*trailing commas", id="trailing_comma"
        ),
        pytest.param("[]", "must be an object with the keys", id="no_object"),
        pytest.param(
            '{"train": [], "val": [], "test": []}',
            "'valid'.*but it has the keys 'train', 'val', 'test'",
            id="val_for_valid",
        ),
        pytest.param('{"train": [], "train": []}', "'train' comes twice", id="repeated_key"),
        pytest.param('{"train": "speech.hdf5", "valid": [], "test": []}', "'train' must be a list", id="no_list"),
        pytest.param(splits("speech.hdf5", 10), "entry 2 of 'train': 10 is not an entry", id="bare_factor"),
        pytest.param(splits(["speech.hdf5", -1]), "entry 1 of 'train': the sampling factor -1", id="negative_factor"),
        pytest.param(splits(["speech.hdf5", "2"]), "sampling factor '2'", id="text_factor"),
        pytest.param(splits(["speech.hdf5", float("nan")]), "sampling factor nan", id="nan_factor"),
        pytest.param(splits(["speech.hdf5", 1, 44.1]), "fallback_sr is 44.1", id="rate_in_kilohertz"),
        pytest.param(
            splits(["speech.hdf5"], ["gone.hdf5"]), "entry 2 of 'train': there is no file .*gone.hdf5", id="absent_file"
        ),
        pytest.param(splits(["speech.hdf5"]), "'train' has no noise", id="no_noise"),
        pytest.param(splits(["speech.hdf5"], ["noise.hdf5", 0]), "'train' has no noise", id="noise_of_factor_0"),
        pytest.param(splits(["noise.hdf5"]), "'train' has no speech", id="no_speech"),
    ],
)
def test_bad_configs(tmp_path, text, message):
    config = corpus(tmp_path)
    config.write_text(text)
    with pytest.raises(DataError, match=rf"dataset\.cfg.*{message}"):
        SpeechDataModule(config).setup("fit")


@pytest.mark.parametrize(
    ("name", "message"), [("gone.cfg", "cannot be opened"), ("noise.hdf5", "HDF5 data"), ("", "directory")]
)
def test_something_else_as_the_config(tmp_path, name, message):
    corpus(tmp_path)
    with pytest.raises(DataError, match=message):
        SpeechDataset(tmp_path / name)


@pytest.mark.parametrize(
    ("role", "clips", "attributes", "message"),
    [
        pytest.param("speech", [tone(440)], {"codec": "mp3"}, "`codec` attribute is 'mp3'", id="unknown_codec"),
        pytest.param("speech", [tone(440)], {"codec": "flac"}, "clip000.*must be 1-D uint8", id="pcm_called_flac"),
        pytest.param(
            "speech", [encoded(tone(440), "flac")], {}, "clip000.*set the file's `codec`", id="flac_called_pcm"
        ),
        pytest.param("speech", [np.zeros((SR, 2), "i2")], {}, r"clip000.*\(channels, samples\)", id="channels_last"),
        pytest.param("speech", [tone(440)], {"sr": "fast"}, "`sr` is 'fast'", id="text_rate"),
        pytest.param("speech", [], {}, "has no recordings", id="no_recordings"),
        pytest.param("clean", [tone(440)], {}, "one of the groups.*holds 'clean'", id="unknown_group"),
    ],
)
def test_bad_files_are_refused_at_once(tmp_path, role, clips, attributes, message):
    config = corpus(tmp_path)
    write_audio(tmp_path / "speech.hdf5", role, clips, **attributes)
    with pytest.raises(DataError, match=rf"speech\.hdf5.*{message}"):
        SpeechDataset(config)


def with_hole(stored):
    stored = stored.copy()
    stored[len(stored) // 2 :][:200] = 0
    return stored


@pytest.mark.parametrize("codec", ["flac", "vorbis"])
@pytest.mark.parametrize(
    "damage",
    [lambda stored: stored[::-1], lambda stored: stored[:0], lambda stored: stored[: len(stored) // 2], with_hole],
    ids=["garbage", "empty", "cut", "hole"],
)
def test_a_clip_that_does_not_decode(tmp_path, codec, damage):
    good = encoded(hiss(8), codec)
    dataset = SpeechDataset(corpus(tmp_path, [good, damage(good)], factor=1, codec=codec), **PLAIN | {"seconds": 8})
    with pytest.raises(DataError, match=rf"speech\.hdf5.*speech/clip001.*does not decode as {codec}"):
        list(Loader(dataset))


def test_a_crop_never_jumps_over_a_damaged_page(tmp_path):
    config = corpus(tmp_path, [with_hole(encoded(hiss(20), "vorbis"))], factor=1, codec="vorbis")
    with open_container(str(config.with_name("speech.hdf5"))) as container, Store() as files:
        array = container.array("speech/clip000")
        with pytest.raises(DataError, match="a page of it is damaged"), opened_clip(array, "vorbis", files) as clip:
            clip.read(5 * SR, 13 * SR)


def test_a_rate_that_contradicts_the_stream(tmp_path):
    with pytest.raises(DataError, match=r"clip000.*encoded at 8000 Hz.*16000"):
        epoch(corpus(tmp_path, [encoded(tone(440), "flac", 8000)], codec="flac"), **PLAIN)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_values_that_are_not_audio(tmp_path, value):
    with pytest.raises(DataError, match=r"noise\.hdf5.*clip000.*NaN"):
        epoch(corpus(tmp_path, noise=[np.full(500, value, "f4")]), **PLAIN)


@pytest.mark.parametrize("codec", ["pcm", "flac"])
def test_a_file_that_changes_is_refused(tmp_path, codec):
    clip = tone(440) if codec == "pcm" else encoded(tone(440), codec)
    dataset = SpeechDataset(corpus(tmp_path, [clip], codec=codec), **PLAIN)
    dataset[0]
    with open(tmp_path / "speech.hdf5", "ab") as file:
        file.write(b"more")
    for _ in ("while open", "when opened again"):
        with dataset, pytest.raises(DataError, match=r"speech\.hdf5.*changed"):
            dataset[0]


def test_only_the_work_that_needs_a_library_asks_for_it(tmp_path, monkeypatch):
    flac = encoded(tone(440), "flac")
    for name in ("soundfile", "soxr", "scipy.signal"):
        monkeypatch.setitem(sys.modules, name, None)
    assert len(epoch(corpus(tmp_path), **PLAIN)["snr"]) == 8
    with pytest.raises(ImportError, match=r"soxr.*batchloom\[audio\]"):
        SpeechDataset(corpus(tmp_path), **SMALL)
    with pytest.raises(ImportError, match=r"soundfile.*batchloom\[audio\]"):
        SpeechDataset(corpus(tmp_path, [flac], codec="flac"), **PLAIN)
