"""Shards on an HTTP server."""

import gzip
import os
import shutil
import ssl
import subprocess
import time
from contextlib import suppress

import numpy as np
import pytest
from servers import FileServer, SigningServer
from shards import Loader, size_of, window_sums, write_tars, write_tokens


@pytest.fixture
def loader(job, tmp_path):
    return Loader(job, tmp_path)


@pytest.fixture
def server(tmp_path):
    with FileServer(tmp_path / "data") as running:
        yield running


def watch_size(server, folder):
    """Returns a list that gets the folder's size again and again."""
    sizes = []

    def files():
        found = {}
        for path in folder.iterdir():
            with suppress(FileNotFoundError):
                found[path.stem] = path.stat().st_size
        return found

    # Files come and go meanwhile. What two passes both see was there at one time.
    def look(number, request):
        if number % 16 == 0:
            first, second = files(), files()
            sizes.append(sum(min(size, second.get(name, 0)) for name, size in first.items()))

    server.fault = look
    return sizes


@pytest.mark.parametrize(
    ("counts", "size", "share", "indexed"),
    [
        pytest.param([150, 250, 200], 60_000, 0.25, False, marks=pytest.mark.full),
        ([500, 900, 1000], 2000, 0.25, True),
        pytest.param([500, 900, 1000], 2000, 2, False, marks=pytest.mark.full),
    ],
    ids=["large samples", "small samples with indexes", "small samples in a large cache"],
)
def test_a_host_fetches_tars_about_once_an_epoch(loader, server, counts, size, share, indexed):
    sums = write_tars(server.folder, counts, size)
    total = size_of(server.folder)
    settings = {"steps": 2 * len(sums) // 12, "cache_bytes": int(share * total)}
    local = loader.sums(
        "tar", server.folder, **settings, **({"write_indexes": 1} if indexed else {})
    )
    assert sorted(local) == sorted(2 * sums)

    first_epoch = loader.sums(
        "tar", server.url + "/{00..02}.tar", ranks=3, cache_bytes=settings["cache_bytes"]
    )
    assert first_epoch == local[: len(sums)]
    assert server.sent <= 1.2 * total

    server.sent = 0
    sizes = watch_size(server, loader.cache / "extents")
    assert loader.sums("tar", server.url + "/{00..02}.tar", ranks=2, **settings) == local
    assert server.sent <= (2.2 if share < 1 else 0.01) * total
    assert "scanning" not in loader.log
    assert max([*sizes, size_of(loader.cache / "extents")]) <= settings["cache_bytes"]


def test_tokens_are_fetched_about_once_and_resume_exactly_on_other_ranks(loader, server):
    sums = write_tokens(server.folder, [700_001, 5, 500_000])
    total = size_of(server.folder)
    url = server.url + "/train_{00000..00002}.npy"
    order = loader.sums("tokens", url, ranks=3, cache_bytes=total // 4)
    assert sorted(order) == sorted(sums) != order
    assert server.sent <= 1.2 * total

    shutil.rmtree(loader.cache)
    server.sent = 0
    assert loader.sums("tokens", url, ranks=2, seek=2100, workers=0) == order[2100:]
    assert server.sent <= 0.3 * total


def test_a_filter_by_label_streams_too(loader, server):
    sums = write_tars(server.folder, [300, 300], 2000)
    order = loader.sums("tar", server.url + "/{00,01}.tar", label=1)
    assert sorted(order) == sorted(sums[1::3])


def test_dropped_stalled_and_refused_requests_change_nothing(loader, server):
    sums = write_tars(server.folder, [60, 60], 30_000)
    faults = {1: "hang up", 2: "drop", 3: (503, {}, b""), 4: "drop", 5: (429, {}, b"")}
    server.fault = lambda number, request: "stall" if number == 40 else faults.get(number % 17)
    order = loader.sums("tar", server.url + "/{00,01}.tar", cache_bytes=1_500_000, timeout=1)
    assert sorted(order) == sorted(sums)


def test_retry_after_is_heeded_in_seconds_and_as_a_date(loader, server):
    sums = write_tokens(server.folder, [20_000])
    # The date is by the server's clock, which is far behind.
    dates = {
        "Date": "Sat, 01 Jan 2000 10:00:00 GMT",
        "Retry-After": "Sat, 01 Jan 2000 10:00:01 GMT",
    }
    faults = {
        1: (429, {"retry-after": 1}, b"slow down"),
        2: (503, dates, b""),
        3: (429, {"Retry-After": "soon"}, b""),
    }
    times = []
    server.fault = lambda number, request: times.append(time.monotonic()) or faults.get(number)
    assert sorted(loader.sums("tokens", server.url + "/train_00000.npy")) == sorted(sums)
    assert min(np.diff(times[:3])) >= 1


@pytest.mark.full
def test_a_server_cannot_hold_a_job_with_retry_after(loader, server):
    server.fault = lambda number, request: (429, {"Retry-After": 86400}, b"")
    error = loader.error("tokens", server.url + "/train_00000.npy", retries=2, timeout=1)
    assert "answered 429 and asks to wait 86400 s (3 attempts)" in error


def test_a_session_token_is_signed(loader, tmp_path):
    """TANDEM_TEST_LIBCURL may name another libcurl.so.4 to do it with."""
    sums = write_tokens(tmp_path / "s3" / "a-bucket" / "odd é+name", [20_000])
    with SigningServer(tmp_path / "s3", "a/secret+") as server:
        loader.environment |= {
            "AWS_ENDPOINT_URL": server.url,
            "AWS_ACCESS_KEY_ID": "KEYID",
            "AWS_SECRET_ACCESS_KEY": server.secret,
            "AWS_SESSION_TOKEN": "a/token+" * 100 + "==",
        }
        if library := os.getenv("TANDEM_TEST_LIBCURL"):
            loader.environment["LD_PRELOAD"] = library
        ours = loader.sums("tokens", "s3://a-bucket/odd é+name/train_00000.npy")
    assert sorted(ours) == sorted(sums)
    token = loader.environment["AWS_SESSION_TOKEN"]
    assert all(sent["x-amz-security-token"] == token for _, sent in server.requests)


def test_a_server_that_stays_down_ends_the_job_and_is_no_bad_sample(loader, server):
    write_tokens(server.folder, [400_000])
    server.fault = lambda number, request: (500, {}, b"") if number > 60 else None
    url = server.url.replace("//", "//me:hunter2@") + "/train_00000.npy?signature=hunter3"
    error = loader.error("tokens", url, ranks=2, retries=2, max_bad_samples=10**6)
    assert f"'{server.url}/train_00000.npy': the server answered 500 (3 attempts)" in error
    assert "skipped" not in error
    assert "hunter" not in error
    assert all(
        path.endswith("hunter3") and "Authorization" in sent for path, sent in server.requests
    )


def test_a_shard_that_changes_is_an_error_and_is_not_taken_from_the_cache_later(loader, server):
    write_tokens(server.folder, [400_000])
    url = server.url + "/train_00000.npy"
    server.fault = lambda number, request: setattr(server, "edition", number > 60)
    assert "has changed on the server" in loader.error("tokens", url)
    tokens = np.load(server.folder / "train_00000.npy")
    tokens[1000:] //= 2
    np.save(server.folder / "train_00000.npy", tokens)
    assert sorted(loader.sums("tokens", url)) == sorted(window_sums(tokens))


def test_gzip_redirects_and_a_server_without_ranges(loader, server):
    sums = write_tars(server.folder, [30, 30], 2000) + write_tars(
        server.folder / "z", [30], 900, "w:gz"
    )
    text = b"To be, or not to be. " * 500
    (server.folder / "a text.gz").write_bytes(gzip.compress(text))
    (server.folder / "empty").touch()
    server.fault = lambda number, request: (
        (302, {"Location": request.path[4:]}, b"moved") if request.path.startswith("/old") else None
    )
    expected = sorted(window_sums(np.frombuffer(text, "u1")))
    assert sorted(loader.sums("tokens", server.url + "/old/{a text.gz,empty}")) == expected
    server.has_ranges = False
    assert sorted(loader.sums("tar", server.url + "/old/{00,01,z/00}.tar", ranks=2)) == sorted(sums)
    sums = write_tokens(server.folder, [50_000])
    assert sorted(loader.sums("tokens", server.url + "/train_00000.npy")) == sorted(sums)


@pytest.mark.full
def test_what_cannot_work_is_refused_with_its_remedy(loader, server):
    write_tars(server.folder, [100], 2000)
    assert "01.tar': the server has no such object" in loader.error(
        "tar", server.url + "/{00,01}.tar"
    )
    assert "with braces" in loader.error("tar", server.url + "/*.tar")
    assert "lower shuffle_window" in loader.error("tar", server.url + "/00.tar", cache_bytes=20_000)


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_https_trusts_only_a_known_certificate(loader, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = FileServer(tmp_path / "data")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    sums = write_tars(server.folder, [24], 2000)
    url = server.url.replace("http", "https") + "/00.tar"
    with server:
        assert "certificate" in loader.error("tar", url)
        loader.environment["CURL_CA_BUNDLE"] = str(certificate)
        assert sorted(loader.sums("tar", url)) == sorted(sums)


def test_a_resume_notices_a_new_etag_but_not_a_new_signature(job, loader, server, tmp_path):
    server.folder.mkdir()
    (server.folder / "a.txt").write_text("some text " * 100)

    def resume(steps):
        data = ("--data", f"{server.url}/a.txt?signature={steps}", "--seq-len", 8)
        flags = (
            "--device",
            "cpu",
            "--global-batch",
            2,
            "--steps",
            steps,
            "--out",
            tmp_path / "run",
        )
        return job(1, "tandem-lm", *data, *flags, environment=loader.environment)

    assert [resume(1).status, resume(2).status] == [0, 0]
    server.edition += 1
    assert "a.txt' has another size or modification time" in resume(3).err
