"""Opens a file as text, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from pathlib import Path
from typing import Any

from tokenizing import BadInputError

PACKED = (".gz", ".zst", ".zstd", ".xz", ".bz2")
# What the decompressors and the parsers raise.
DAMAGE = (EOFError, ValueError, OSError, zlib.error, lzma.LZMAError)
PARQUET, ARROW = b"PAR1", (b"ARROW1\0", b"\xff\xff\xff\xff")
ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
UTF_16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
OTHER_FORMATS = {
    "a zip archive or an Office file": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "a tar archive": rb"(?s:.{257})ustar[ \0]",
    "a PDF file": rb"%PDF-\d",
    "an RTF file": rb"\{\\rtf",
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
SAVED_STATE = "state.json"


def suffixes_of(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in PACKED else path


def is_saved_state(path: Path) -> bool:
    """This file stands for the folder that `save_to_disk` wrote, of which it lists the shards."""
    return (
        path.name == SAVED_STATE
        and path.is_file()
        and path.with_name("dataset_info.json").is_file()
        and b'"_data_files"' in path.read_bytes()
    )


def unpacked(file: io.BufferedReader) -> Any:
    start = file.peek(16)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if re.match(rb"BZh\d1AY&SY", start):
        return bz2.BZ2File(file)
    if ZSTD.match(start):
        import pyarrow

        # The zstandard package would take a file that is cut off for a whole one.
        return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
    return file


def open_text(path: Path, file: io.BufferedReader) -> io.TextIOBase:
    stream = unpacked(file)
    start = stream.peek(512)
    if start.startswith(LFS_POINTER):
        raise BadInputError(f"'{path}' is a Git LFS pointer; fetch the file with git lfs pull")
    for kind, pattern in OTHER_FORMATS.items():
        if re.match(pattern, start):
            raise BadInputError(f"'{path}' is {kind}; make text, JSON Lines or Parquet of it")
    return io.TextIOWrapper(stream, encoding="utf-16" if start.startswith(UTF_16) else "utf-8-sig")
