"""Reads the rows of Parquet and Arrow files, and of what `save_to_disk` wrote."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizing.library import datasets_library

BATCH = 256


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # `datasets` has no feature for its maps

    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=BATCH):
        yield from rows_of(batch)


def arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    datasets = datasets_library()
    stored = datasets.load_from_disk if path.is_dir() else datasets.Dataset.from_file
    # As Arrow, lest a column of images or sound be decoded.
    for batch in stored(str(path.absolute())).with_format("arrow").iter(BATCH):
        yield from rows_of(batch)


def rows_of(batch: Any) -> Iterator[dict[str, Any]]:
    import pyarrow

    def as_written(value: Any, kind: Any) -> Any:
        """Arrow fills in null for the keys that only other objects have."""
        if value is None:
            return None
        if isinstance(kind, pyarrow.JsonType):
            return json.loads(value)
        if isinstance(kind, pyarrow.StructType):
            return {k: as_written(v, kind[k].type) for k, v in value.items() if v is not None}
        if isinstance(kind, pyarrow.MapType):
            return {k: as_written(v, kind.item_type) for k, v in value.items() if v is not None}
        if isinstance(value, list) and hasattr(kind, "value_type"):
            return [as_written(item, kind.value_type) for item in value]
        return value

    columns = pyarrow.struct(batch.schema)
    return (as_written(row, columns) for row in batch.to_pylist(maps_as_pydicts="lossy"))
