"""Damaged files, under the address and undefined-behaviour sanitizers."""

import gzip
import subprocess

import numpy as np
import sets
from probe import BIN

MUTATIONS = 2000


def write_corpus(root):
    """Valid files, each after a letter that names its parser. They serve libFuzzer too."""
    image = sets.picture(33, 21)
    array = sets.idx(sets.noise(2, 3, 4))
    contents = [b"d" + sets.encode(image), b"d" + sets.encode(image, progressive=True)]
    contents += [b"d" + sets.encode(image.convert("CMYK"))]
    contents += [b"d" + sets.encode(image, kind, exif=sets.exif(7)) for kind in ("JPEG", "PNG")]
    contents += [b"d" + sets.encode(each, "PNG") for each in (image, image.quantize(9))]
    for lossless in (False, True):
        contents += [b"d" + sets.encode(image, "WEBP", lossless=lossless, exif=sets.exif(7))]
    contents += [b"i" + array, b"i" + gzip.compress(array, mtime=0), b"t/a/b.jpg 1\r\n\nc  22\n"]
    labels = [[1, 300, 2**40], np.arange(3), list(np.arange(3))]
    for protocol in ("python2", 2, 4, 5):
        entries = [{"data": sets.noise(2, 5), "labels": each, "names": ["a"]} for each in labels]
        contents += [b"p" + sets.pickled(entry, protocol) for entry in entries]
    for compressed in (True, False):
        sets.svhn(root, compressed, count=1)
        contents += [b"m" + bytes(116) + (root / "train_32x32.mat").read_bytes()[116:]]
    contents += [b"c" + sets.coco(root).read_bytes()]
    contents += [b"v" + (sets.voc(root) / "Annotations/000005.xml").read_bytes()]
    return [sets.write(root / "corpus" / str(i), content) for i, content in enumerate(contents)]


def test_damaged_files_are_read_or_refused_and_never_crash(tmp_path):
    files = write_corpus(tmp_path)
    command = [BIN / "image-mutate", str(MUTATIONS), *files]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    taken = [int(count) for count in done.stdout.split()]
    assert len(taken) == len(files)
    assert all(0 < count < MUTATIONS for count in taken), taken
