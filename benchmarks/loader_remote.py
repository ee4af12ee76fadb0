"""Times remote shards against local ones, and start-up as token files grow.

Needs `launch/build loader-sources`.
"""

import argparse
import io
import json
import os
import re
import statistics
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from cluster import BIN, Cluster
from PIL import Image

LATENCY = 0.017  # seconds
BATCH = 64
SHARDS = 32
DEMAND = 0.7  # the share of the local loader's rate that training asks for
MOST_SLOWDOWN = 0.13

Result = dict[str, float]


class Server(ThreadingHTTPServer):
    """Serves ranges of a folder's files on the loopback interface, each after LATENCY."""

    request_queue_size = 256

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.sent: list[int] = []

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):
            raise


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def do_GET(self) -> None:
        time.sleep(LATENCY)
        path = self.server.folder / Path(self.path).name
        if not path.is_file():
            self.send_error(404)
            return
        size = path.stat().st_size
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        count = min(last + 1, size) - first
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{first + count - 1}/{size}")
        self.send_header("Content-Length", str(count))
        self.end_headers()
        self.server.sent.append(count)
        with path.open("rb") as file:
            self.connection.sendfile(file, first, count)

    def log_message(self, *arguments: object) -> None:
        pass


def run(**job: object) -> Result:
    program = ["env", "no_proxy=*", BIN / "loader-sources", json.dumps(job)]
    result: Result = json.loads(Cluster().run("loader-sources", 1, program))
    return result


def median(results: Sequence[Result], name: str) -> float:
    return statistics.median(result[name] for result in results)


def write_shards(folder: Path, count: int) -> int:
    """256 by 256 noise JPEGs in 20 classes. Returns the shards' bytes."""
    random = np.random.default_rng(0)
    images = []
    for _ in range(256):
        encoded = io.BytesIO()
        Image.fromarray(random.integers(0, 256, (256, 256, 3), np.uint8)).save(encoded, "JPEG")
        images.append(encoded.getvalue())
    folder.mkdir()
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard:02}.tar", "w") as archive:
            for i in range(shard, count, SHARDS):
                for field, content in ("cls", b"%d" % (i % 20)), ("jpg", images[i % len(images)]):
                    member = tarfile.TarInfo(f"{i}.{field}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    os.sync()
    return sum(file.stat().st_size for file in folder.iterdir())


def compare_remote(scratch: Path, images: int, rounds: int) -> None:
    folder = scratch / "shards"
    total = write_shards(folder, images)
    names = f"{{00..{SHARDS - 1}}}.tar"
    local = {"shards": f"{folder}/{names}", "batch": BATCH, "cache_folder": str(scratch / "cache")}
    free = [run(**local, write_indexes=True) for _ in range(rounds)]
    rate = median(free, "samples") / median(free, "seconds")
    paced = local | {"step_seconds": BATCH / (DEMAND * rate)}

    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def remote() -> Result:
            server.sent.clear()
            with tempfile.TemporaryDirectory(dir=scratch) as cache:
                url = f"http://127.0.0.1:{server.server_port}/{names}"
                cold = {"shards": url, "cache_folder": cache, "cache_bytes": total // 4}
                return run(**paced | cold) | {"fetched": sum(server.sent) / total}

        pairs = [(run(**paced) | {"fetched": 0}, remote()) for _ in range(rounds)]
        for index in folder.glob("*.index"):
            index.unlink()
        unindexed = remote()
        server.shutdown()

    print(
        f"remote: {images} images, {total / 1e6:.0f} MB; the local loader gives {rate:.0f} a"
        f" second, and the consumer draws {DEMAND:.0%} of that"
    )
    print(f"{'source':32}{'first batch s':>14}{'epoch s':>9}{'over local':>12}{'fetched':>9}")
    rows = {
        "local": [pair[0] for pair in pairs],
        "remote, indexes beside shards": [pair[1] for pair in pairs],
        "remote, first scan of shards": [unindexed],
    }
    for name, results in rows.items():
        slowdown = median(results, "seconds") / median(rows["local"], "seconds") - 1
        print(
            f"{name:32}{median(results, 'first_seconds'):14.2f}{median(results, 'seconds'):9.2f}"
            f"{slowdown:12.1%}{median(results, 'fetched'):8.2f}x"
            + (f"  above the target of {MOST_SLOWDOWN:.0%}" if slowdown > MOST_SLOWDOWN else "")
        )


def compare_sizes(scratch: Path, rounds: int) -> None:
    print("tokens: a sparse file, 200 steps of 16 sequences of 1024")
    print(f"{'tokens':8}{'first batch ms':>16}{'own MiB':>9}{'mapped MiB':>12}")
    for power in 8, 9, 10:
        results = []
        for _ in range(rounds):
            with tempfile.NamedTemporaryFile(dir=scratch, suffix=".bin") as file:
                file.truncate(2 * 10**power)
                results.append(run(tokens=file.name, batch=16, steps=200))
        print(
            f"10^{power:<5}{1000 * median(results, 'first_seconds'):16.1f}"
            f"{median(results, 'own_mib'):9.1f}{median(results, 'mapped_mib'):12.1f}"
        )


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser("benchmarks/loader_remote.py", description=__doc__)
    parser.add_argument("--only", choices=("remote", "tokens"))
    parser.add_argument("--images", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="tandem-remote-") as scratch:
        if flags.only != "tokens":
            compare_remote(Path(scratch), flags.images, flags.rounds)
        if flags.only != "remote":
            compare_sizes(Path(scratch), flags.rounds)


if __name__ == "__main__":
    main(sys.argv[1:])
