"""Imports Hugging Face's `datasets`, set up to be quiet and to ask no server but the hub."""

from typing import Any


def datasets_library() -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it raises what it logs
    return datasets
