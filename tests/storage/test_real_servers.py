"""rclone's S3 and HTTP servers, on the loopback address and over TLS with a certificate of the test's own."""

import contextlib
import os
import re
import shutil
import ssl
import subprocess

import pytest
from support.storage import SECRET, assert_every_row_once, noisy_h5
from support.stores import assert_killed_run_resumes, assert_lists_and_reads, write_objects

from batchloom import DataError, HDF5Dataset, Loader
from batchloom.storage.locations import located
from batchloom.storage.settings import using_storage

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("rclone") and shutil.which("openssl")), reason="needs rclone and openssl"),
]


@pytest.fixture
def certificate(tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -keyout key.pem -out certificate.pem"
    command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    return tmp_path / "certificate.pem"


@contextlib.contextmanager
def rclone(protocol, folder, certificate, *arguments):
    command = ["rclone", "serve", protocol, folder, "--addr=127.0.0.1:0", f"--config={os.devnull}", "--read-only"]
    command += [f"--cert={certificate}", f"--key={certificate.with_name('key.pem')}", "--dir-cache-time=0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(match[0] for line in server.stderr if (match := re.search(r"https://127.0.0.1:\d+", line)))
        finally:
            server.kill()


@pytest.fixture
def s3_options(served, certificate):
    """The folder `served` is a bucket."""
    with rclone("s3", served.parent, certificate, f"--auth-key=dummy,{SECRET}") as url:
        yield {"endpoint_url": url, "key": "dummy", "secret": SECRET, "client_kwargs": {"verify": str(certificate)}}


def test_two_ranks_train_are_killed_and_resume(s3_options, served, certificate, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    login = f"{{key:dummy,secret:{SECRET},endpoint_url:'{s3_options['endpoint_url']}'}}"
    assert_killed_run_resumes(lambda: "s3://served", login, served, tmp_path, monkeypatch)


def test_s3_lists_reads_and_checks_signatures(s3_options, served):
    with using_storage(s3_options):
        assert_lists_and_reads(located("s3://served"), write_objects(served))
    for wrong, message in [
        ({"secret": "wrong"}, "403, SignatureDoesNotMatch.* Check the credentials"),
        ({"client_kwargs": {}}, "no secure connection.* AWS_CA_BUNDLE"),
    ]:
        with pytest.raises(DataError, match=message):
            HDF5Dataset("s3://served/top", storage_options=s3_options | wrong)


def test_https_with_a_password(served, certificate):
    x = noisy_h5(served / "a.h5")
    with rclone("http", served, certificate, "--user=me", f"--pass={SECRET}") as url:
        options = {"ssl": ssl.create_default_context(cafile=certificate)}
        dataset = HDF5Dataset(url.replace("//", f"//me:{SECRET}@"), storage_options=options)
        assert_every_row_once(Loader(dataset), x)
        with pytest.raises(DataError, match="no secure connection"):
            HDF5Dataset(f"{url}/a.h5")
