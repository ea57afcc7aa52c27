"""S3, GCS, Azure and the Hugging Face Hub, each as its documentation describes it."""

import gc
import os
import time
import traceback
from email.utils import formatdate

import numpy as np
import pytest
from support.cases import slow
from support.cloud_servers import CloudServer
from support.range_server import Handler, RangeServer
from support.storage import SECRET, assert_every_row_once, noisy_h5
from support.stores import NAMES, assert_lists_and_reads, write_objects

from batchloom import DataError, HDF5Dataset, Loader, NPZDataset
from batchloom.storage.failures import AccessDenied, ObjectChanged
from batchloom.storage.files import File, optional_file
from batchloom.storage.listing import list_files
from batchloom.storage.locations import join, located
from batchloom.storage.settings import using_storage
from batchloom.storage.store import Store

LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs", "hf": "huggingface_hub"}

every_store = pytest.mark.parametrize("cloud", ["s3", slow("gs"), slow("az"), "hf"], indirect=True)
only_s3 = pytest.mark.parametrize("cloud", ["s3"], indirect=True)
only_hub = pytest.mark.parametrize("cloud", ["hf"], indirect=True)


@pytest.fixture
def cloud(request, served, short_pauses, monkeypatch):
    pytest.importorskip(LIBRARIES[request.param])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with CloudServer(served, request.param) as running:
        yield running


def root_of(cloud, **options):
    with using_storage(cloud.options, **options):
        return located(cloud.root)


@every_store
def test_listing_and_reading(cloud, served):
    assert_lists_and_reads(root_of(cloud), write_objects(served))


def test_a_disk_lists_and_reads_the_same_and_follows_no_loop_of_links(served):
    contents = write_objects(served)
    assert_lists_and_reads(str(served), contents)
    (served / "a/deep/up").symlink_to(served / "a")
    assert sorted(list_files(str(served), recursive=True).names) == sorted(contents)
    (served / "broken").symlink_to("nowhere")
    with pytest.raises(DataError, match="broken: cannot be opened"):
        Store().read_objects([str(served / "broken")])


@every_store
def test_a_read_is_one_request_and_all_are_counted(cloud, served):
    x = noisy_h5(served / "a.h5", rows=40, width=2**16, chunk=1, compression=None)
    dataset = HDF5Dataset(f"{cloud.root}/*.h5", storage_options=cloud.options)
    loader = Loader(dataset, batch_size=1, shuffle="global", memory_limit="1MiB")
    cloud.reset_counts()
    assert_every_row_once(loader, x)
    assert loader.stats()["requests"] == cloud.requests <= 42
    assert cloud.bytes_sent < 1.01 * x.nbytes


@every_store
def test_a_replaced_object_is_never_read(cloud, served):
    (served / "a").write_bytes(b"old bytes")
    file = list_files(root_of(cloud)).file(0)
    (served / "a").write_bytes(b"new bytes")
    os.utime(served / "a", (1, 1))
    with pytest.raises(ObjectChanged, match="a: the object was changed"):
        Store().read(file, 0, 3)


@every_store
@pytest.mark.parametrize(
    ("status", "code", "remedy"),
    [
        (403, "InvalidObjectState", "Restore the object"),
        slow(404, "NoSuchBucket", "Check the bucket's name"),
        slow(400, "ExpiredToken", "Check the credentials"),
        slow(409, "BlobArchived", "out of the archive tier"),
    ],
)
def test_a_refusal_is_quoted_with_its_remedy_and_is_no_absence(cloud, status, code, remedy):
    cloud.refusal = lambda request: (status, code)
    with pytest.raises(DataError, match=rf"{cloud.root}/a: .*{status}, {code}: Refused.*{remedy}") as caught:
        Store().read_objects([join(root_of(cloud), "a")])
    shown = "".join(traceback.format_exception(caught.value))
    signatures = [part[4:] for path in cloud.asked for part in path.split("&") if part.startswith("sig=")]
    assert not [secret for secret in [SECRET, *signatures] if secret in shown]
    assert cloud.requests <= 2


@every_store
@pytest.mark.parametrize(("status", "code"), [(400, "ThrottlingException"), slow(403, "rateLimitExceeded")])
def test_throttling_is_known_by_its_code(cloud, served, status, code):
    (served / "a").write_bytes(b"bytes")
    cloud.refusal = lambda request: (status, code) if cloud.requests <= 3 else None
    assert File.at(join(root_of(cloud), "a")).size == 5


@only_hub
@pytest.mark.parametrize("form", ["seconds", slow("date"), slow("hub")])
def test_no_request_is_sent_during_the_pause_that_a_store_asks_for(cloud, served, form):
    write_objects(served)
    headers = {
        "seconds": {"Retry-After": "1"},
        "date": {"Retry-After": formatdate(time.time() + 3, usegmt=True)},
        "hub": {"RateLimit": '"resolvers";r=0;t=1'},
    }[form]
    times = []
    cloud.refusal = lambda request: times.append(time.monotonic()) or (len(times) == 1 and (429, "", headers))
    assert File.at(join(root_of(cloud), "top")).size == 15
    assert times[1] - times[0] >= 1


@only_hub
def test_a_pause_of_hours_is_an_error_at_once(cloud):
    cloud.refusal = lambda request: (429, "", {"Retry-After": "7200"})
    with pytest.raises(DataError, match="asks for a pause of 7200 s"):
        File.at(join(root_of(cloud), "a"))


@only_hub
def test_a_redirect_is_kept_until_it_is_refused_and_then_renewed_once(cloud, served):
    data = np.random.default_rng(0).bytes(2**21)
    (served / "a").write_bytes(data)
    file = File.at(join(root_of(cloud), "a"))
    offsets = np.arange(0, len(data), 2**17)
    for cloud.signature in "112":
        buffer, _ = Store().read_ranges([file], offsets * 0, offsets, offsets * 0 + 1)
        assert buffer.tobytes() == data[:: 2**17]
    assert sum("/resolve/" in path for path in cloud.asked) == 2


@only_s3
def test_renewed_keys_are_read_from_their_file(cloud, served, tmp_path, monkeypatch):
    write_objects(served)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    cloud.options = {"endpoint_url": cloud.url}
    root = root_of(cloud)
    for key in ("FIRST", "SECOND"):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\n")
        cloud.refusal = lambda request, key=key: key not in request.headers["Authorization"] and (400, "ExpiredToken")
        assert all(Store().read_objects([join(root, name) for name in NAMES]))


@pytest.mark.parametrize("cloud", [slow("gs")], indirect=True)
def test_a_refused_google_token_is_renewed(cloud, served):
    from google.auth.credentials import Credentials

    class Dummy(Credentials):
        def refresh(self, request):
            self.token = valid

    write_objects(served)
    cloud.options["token"] = Dummy()
    root = root_of(cloud)
    cloud.refusal = lambda request: request.headers["Authorization"] != f"Bearer {valid}" and (401, "authError")
    for valid in ("first", "second"):  # noqa: B007 - both closures read it
        assert all(Store().read_objects([join(root, name) for name in NAMES]))


@only_s3
def test_a_listing_that_cannot_go_on_is_refused(cloud, served, monkeypatch):
    write_objects(served)
    reply = Handler._reply

    def without_token(handler, status, body=b"", headers=None):
        reply(handler, status, body.replace(b"NextContinuationToken", b"NextMarker"), headers)

    monkeypatch.setattr(Handler, "_reply", without_token)
    with pytest.raises(DataError, match="lists only a part"):
        list_files(root_of(cloud), recursive=True)


@only_s3
def test_a_bucket_in_another_region_is_found(cloud, served):
    write_objects(served)
    moved = 301, "PermanentRedirect", {"x-amz-bucket-region": "ap-south-1"}
    cloud.refusal = lambda request: "/ap-south-1/" not in request.headers["Authorization"] and moved
    assert all(Store().read_objects([join(root_of(cloud), name) for name in NAMES]))


@pytest.mark.parametrize(
    ("cloud", "in_url", "in_options"),
    [("s3", "s3a", "s3"), slow("s3", "S3", "s3a"), slow("gs", "gs", "gcs"), slow("az", "abfss", "az")],
    indirect=["cloud"],
)
def test_options_hold_for_every_spelling_of_a_protocol(cloud, served, in_url, in_options):
    np.save(served / "a.npy", np.arange(5))
    options = {in_options: cloud.options, "https": {"headers": {}}}
    with using_storage(options):  # first, since without the options a client would look for the real store
        assert located(f"{in_url}://bucket").options == cloud.options
    assert len(NPZDataset(f"{in_url}://bucket/a.npy", storage_options=options)) == 5


@every_store
def test_options_under_a_protocol_hold_beside_shared_ones(cloud, served):
    (served / "a").write_bytes(b"bytes")
    cloud.options = {cloud.root[:2]: cloud.options, "use_listings_cache": False}
    assert File.at(join(root_of(cloud), "a")).size == 5


@only_s3
def test_an_unknown_option_and_a_missing_bucket_are_named(cloud):
    with pytest.raises(DataError, match=r"unknown option 'region_name'.* under `client_kwargs`"):
        NPZDataset("s3://bucket/a.npy", storage_options=cloud.options | {"region_name": "eu-west-1"})
    with pytest.raises(DataError, match="names no bucket"):
        NPZDataset("s3:///bucket/a.npy", storage_options=cloud.options)
    assert cloud.requests == 0


@only_s3
def test_whole_objects_are_kept_and_a_change_is_noticed(cloud, served, tmp_path):
    contents = write_objects(served)

    def bytes_sent_for(root):
        cloud.reset_counts()
        found = Store().read_objects([join(root, name) for name in contents])
        assert [one.data.tobytes() for one in found] == list(contents.values())
        return cloud.bytes_sent

    first_run = root_of(cloud, cache_dir=tmp_path / "cache")
    assert bytes_sent_for(first_run) == sum(map(len, contents.values()))
    assert (bytes_sent_for(first_run), cloud.requests) == (0, 0)
    assert bytes_sent_for(root_of(cloud, cache_dir=tmp_path / "cache")) <= len(contents)

    contents["top"] = b"new"
    (served / "top").write_bytes(b"new")
    for entry in sorted((tmp_path / "cache").rglob("*.object"))[::2]:
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert bytes_sent_for(root_of(cloud, cache_dir=tmp_path / "cache")) >= 3


@only_s3
@pytest.mark.parametrize(("status", "code"), [(403, "InvalidObjectState"), (400, "ExpiredToken")])
def test_an_optional_file_that_is_archived_or_out_of_reach_is_not_absent(cloud, status, code):
    cloud.refusal = lambda request: (403, "AccessDenied")
    assert optional_file(join(root_of(cloud), "a.idx")) is None
    cloud.refusal = lambda request: (status, code)
    with pytest.raises(DataError, match=code):
        optional_file(join(root_of(cloud), "a.idx"))


def test_a_server_that_always_sends_a_part_of_a_range(server, served):
    data = np.random.default_rng(0).bytes(5000)
    (served / "a").write_bytes(data)
    server.fault = lambda number: "less"
    url = located(f"{server.url}/a")
    assert Store().read(File.at(url), 7, 4000).tobytes() == data[7:4007]
    assert Store().read_objects([url], last=100)[0].data.tobytes() == data[-100:]


def test_a_login_page_is_no_object(served):
    class LoggedOut(Handler):
        def _answer(self, fault):
            self._reply(200, b"\n<!DOCTYPE html><form>", {"Content-Type": "text/html; charset=utf-8"})

    with RangeServer(served, handler=LoggedOut) as server, pytest.raises(DataError, match="0: it is a web page"):
        Store().read_objects([located(f"{server.url}/c/0")])


@pytest.mark.parametrize("threshold", [0, 555])
def test_the_garbage_collector_is_left_as_it_was(server, threshold):
    usual = gc.get_threshold()
    gc.set_threshold(threshold)
    try:
        server.fault = lambda number: 403 if number > 2 else None
        urls = [located(f"{server.url}/{name}") for name in "ab"]
        assert Store().read_objects(urls) == [None, None]
        with pytest.raises(AccessDenied):
            Store().read_objects(urls)
        assert gc.get_threshold() == (threshold, *usual[1:])
    finally:
        gc.set_threshold(*usual)


class Redirecting(Handler):
    SIGNED = "/a.npy?name=UTF-8%27%27a&type=a%2Fb"

    def _answer(self, fault):
        if self.path == "/7/download/":
            self._reply(302, headers={"Location": self.SIGNED})
        elif self.path == self.SIGNED:
            weak = "W/" * (self.server.requests % 2)
            self._send_file(self.server.folder / "a.npy", fault, ETag=f'{weak}"{self.server.tag()}"')
        else:
            self._reply(403)


def test_a_download_link_that_leads_to_a_signed_url(served):
    np.save(served / "a.npy", np.arange(64))
    with RangeServer(served, handler=Redirecting) as server:
        server.gives_versions = False
        server.tag = lambda: "one"
        assert [row["x"] for row in NPZDataset(f"{server.url}/7/download/", ["x"])] == list(range(64))
        with pytest.raises(AccessDenied):
            Store().read_objects([located(f"{server.url}/absent")])

        server.tag = lambda: f"replica{server.requests}"
        with pytest.raises(DataError, match=r"from version 'replica\d+' to 'replica\d+'"):
            NPZDataset(f"{server.url}/7/download/")
