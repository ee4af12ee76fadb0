"""Shards on a real S3 server, which checks every signature."""

import http.client
import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from servers import Relay
from shards import Loader, size_of, window_sums, write_tars, write_tokens

WEED = Path(__file__).resolve().parents[3] / ".venv" / "bin" / "weed"
KEY, SECRET = "TESTKEYID0123", "a/secret+of:the-test"

pytestmark = pytest.mark.skipif(not WEED.exists(), reason="needs SeaweedFS")


class Seaweed:
    def __init__(self, folder):
        names = [f"{part}.port" for part in ("master", "volume", "filer", "s3")]
        with ExitStack() as stack:
            self.ports = {
                name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                for name in names + [f"{name}.grpc" for name in names]
            }
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": "reader", "credentials": credentials, "actions": ["Read", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        settings = self.ports | {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": "filer.sock",
            "s3.localSocket": "s3.sock",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
        }
        self.log = folder / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [WEED, "server", "-s3", *(f"-{name}={value}" for name, value in settings.items())],
                cwd=folder,
                env={"HOME": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def request(self, part, method, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.ports[f"{part}.port"], timeout=60)
        try:
            connection.request(method, quote(path), body)
            return connection.getresponse().status
        finally:
            connection.close()

    def put(self, key, content):
        assert self.request("filer", "PUT", f"/buckets/data/{key}", content) < 300

    def upload(self, folder, prefix):
        for path in folder.iterdir():
            self.put(f"{prefix}/{path.name}", path.read_bytes())

    def wait_until_ready(self):
        deadline = time.monotonic() + 90
        while True:
            try:
                self.request("s3", "GET", "/")
                return self.put("ready", b"yes")
            except (OSError, AssertionError):
                assert self.process.poll() is None, self.log.read_text()
                assert time.monotonic() < deadline, self.log.read_text()
                time.sleep(0.2)


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.process.kill()
        server.process.wait()
        for port in server.ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()


@pytest.fixture
def relay(seaweed):
    with Relay(seaweed.ports["s3.port"]) as running:
        yield running


@pytest.fixture
def loader(job, tmp_path, relay):
    loader = Loader(job, tmp_path)
    loader.environment["AWS_ENDPOINT_URL"] = relay.url
    return loader


def give_key(loader, key=KEY, secret=SECRET):
    loader.environment |= {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}


def test_tars_come_as_from_disk_though_connections_drop(seaweed, relay, loader, tmp_path):
    # The loader reads 4 steps of 12 ahead, into the next epoch too. That must be a small part.
    write_tars(tmp_path / "tars", [56, 72] * 6, 60_000)
    seaweed.upload(tmp_path / "tars", "odd é+name=&%20")
    total = size_of(tmp_path / "tars")
    give_key(loader)
    relay.fault = lambda number, request: {0: "drop", 5: "hang up"}.get(number % 23)
    order = loader.sums("tar", "s3://data/odd é+name=&%20/*.tar", ranks=2, cache_bytes=total // 4)
    assert order == loader.sums("tar", tmp_path / "tars")
    assert relay.sent <= 1.2 * total


def test_a_listing_of_several_pages_loses_no_shard(seaweed, relay, loader):
    tokens = np.random.default_rng(0).integers(0, 50257, (1100, 8), "<u2")
    with ThreadPoolExecutor(4) as pool:
        names = [f"many/{i:04}.bin" for i in range(len(tokens))]
        list(pool.map(seaweed.put, names, [row.tobytes() for row in tokens]))
    seaweed.put("many more/0.bin", b"xx")
    sums = loader.sums("tokens", "s3://data/many", seq_len=64, key=KEY, secret=SECRET)
    assert sorted(sums) == sorted(window_sums(tokens.ravel(), 64))
    assert any("continuation-token" in path for path, _ in relay.requests)


def test_a_key_in_the_credentials_file_is_read_again_when_refused(seaweed, relay, loader, tmp_path):
    sums = write_tokens(tmp_path / "tokens", [30_000, 20_000])
    seaweed.upload(tmp_path / "tokens", "tokens-v1.5")
    file = Path(loader.environment["AWS_SHARED_CREDENTIALS_FILE"])
    profile = f"[work]\naws_access_key_id = {KEY}\naws_secret_access_key = "
    file.write_text(profile + "expired")
    loader.environment["AWS_PROFILE"] = "work"

    def renew(number, request):
        if number == 1:
            file.write_text(profile + SECRET)

    relay.fault = renew
    assert sorted(loader.sums("tokens", "s3://data/tokens-v1.5")) == sorted(sums)


@pytest.mark.parametrize(
    ("key", "secret", "answer"),
    [
        (KEY, "wrong-secret", "403 SignatureDoesNotMatch; check the key"),
        ("WRONGKEYID", SECRET, "403 InvalidAccessKeyId; check the key"),
        ("", "", "403 AccessDenied; no key was found"),
    ],
)
def test_a_wrong_key_fails_at_once_and_is_never_shown(relay, loader, key, secret, answer):
    give_key(loader, key, secret)
    error = loader.error("tokens", "s3://data/ready")
    assert answer in error
    assert not any(word in error for word in (KEY, SECRET, "WRONGKEYID", "wrong-secret"))
    assert len(relay.requests) <= 2


def test_an_answer_that_quotes_the_token_or_never_ends_is_not_passed_on(relay, loader):
    give_key(loader)
    loader.environment["AWS_SESSION_TOKEN"] = "the-token"
    body = b"<Error><Code>ExpiredToken</Code><Token-0>the-token</Token-0></Error>"
    relay.fault = lambda number, request: (400, {}, body)
    error = loader.error("tar", "s3://data/")
    assert "400 ExpiredToken" in error
    assert "the-token" not in error
    assert relay.requests[0][1]["x-amz-security-token"] == "the-token"
    assert "x-amz-security-token" in relay.requests[0][1]["Authorization"]

    page = b"<IsTruncated>true</IsTruncated><NextContinuationToken>a</NextContinuationToken>"
    relay.fault = lambda *_: (200, {}, b"<ListBucketResult>%s</ListBucketResult>" % page)
    assert "not an S3 listing" in loader.error("tar", "s3://data/")
