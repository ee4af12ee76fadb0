"""Reads the rows of Parquet and Arrow files, and of what `save_to_disk` wrote."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizing.library import datasets_library

BATCH = 256


class ClassName(str):
    """The name of a ClassLabel's value. One that is no class keeps its digits, and is number -1."""

    number = -1


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # `datasets` has no feature for its maps

    file = pyarrow.parquet.ParquetFile(path)
    described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    for batch in file.iter_batches(batch_size=BATCH):
        yield from with_class_names(rows_of(batch), described.get("info", {}).get("features"))


def arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    datasets = datasets_library()
    stored = datasets.load_from_disk if path.is_dir() else datasets.Dataset.from_file
    table = stored(str(path.absolute()))
    features = table.features.to_dict()
    # As Arrow, lest a column of images or sound be decoded.
    for batch in table.with_format("arrow").iter(BATCH):
        yield from with_class_names(rows_of(batch), features)


def has_classes(features: Any) -> bool:
    return '"_type": "ClassLabel"' in json.dumps(features)


def with_class_names(rows: Iterator[dict[str, Any]], features: Any) -> Iterator[dict[str, Any]]:
    """`features` is as `datasets` writes it in JSON."""
    return (named(row, features) for row in rows) if has_classes(features) else rows


def named(value: Any, feature: Any) -> Any:
    if isinstance(feature, list):
        return named(value, feature[0])
    if not isinstance(feature, dict):
        return value
    if feature.get("_type") in ("List", "LargeList", "Sequence"):
        return named(value, feature["feature"])
    if isinstance(value, list):
        return [named(item, feature) for item in value]
    if isinstance(value, dict):
        return {key: named(item, feature.get(key)) for key, item in value.items()}
    if feature.get("_type") != "ClassLabel" or type(value) is not int or not feature.get("names"):
        return value
    if not 0 <= value < len(feature["names"]):
        return ClassName(value)
    name = ClassName(feature["names"][value])
    name.number = value
    return name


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
