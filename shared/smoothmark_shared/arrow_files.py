"""Reads Parquet files, Arrow files and the directories that Hugging Face's `save_to_disk` writes."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from smoothmark_shared.errors import InputError

ARROW_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather")
DATASET_STATE_FILE, DATASET_INFO_FILE, DATASET_SPLITS_FILE = "state.json", "dataset_info.json", "dataset_dict.json"
PARQUET_SIGNATURE, ARROW_FILE_SIGNATURE = b"PAR1", b"ARROW1"
BATCH_ROWS = 64  # It is small because the size limit is checked after each batch is decompressed.


def is_saved_dataset(path: Path) -> bool:
    return (path / DATASET_STATE_FILE).is_file() and (path / DATASET_INFO_FILE).is_file()


def is_arrow_source(path: Path) -> bool:
    return path.suffix.lower() in ARROW_SUFFIXES or is_saved_dataset(path) or (path / DATASET_SPLITS_FILE).is_file()


def iter_arrow_rows(path: Path, limit: int) -> Iterator[dict[str, Any]]:
    """Yield each row as JSON values. Raise `InputError` if the decompressed rows exceed `limit` bytes."""
    import pyarrow

    size = 0
    try:
        for batch in (batch for file in _list_data_files(path) for batch in _iter_batches(file)):
            if (size := size + batch.nbytes) > limit:
                raise InputError(f"{path} unpacks to more than the limit of {limit >> 20:,} MiB")
            yield from json.loads(json.dumps(batch.to_pylist(), default=_encode_value))
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged, or is not Parquet or Arrow data ({error})"
        raise InputError(f"cannot read {path}: {cause}") from error


def _list_data_files(path: Path) -> list[Path]:
    if (path / DATASET_SPLITS_FILE).is_file():
        splits = json.loads((path / DATASET_SPLITS_FILE).read_bytes())["splits"]
        if len(splits) != 1:
            raise InputError(f"{path} has the splits {', '.join(splits)}; give the directory of one of them")
        path = path / Path(splits[0]).name
    if not path.is_dir():
        return [path]
    data_files = json.loads((path / DATASET_STATE_FILE).read_bytes())["_data_files"]
    return [path / Path(data_file["filename"]).name for data_file in data_files]


def _iter_batches(path: Path) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    with path.open("rb") as file:
        signature = file.peek(len(ARROW_FILE_SIGNATURE))
        if signature.startswith(PARQUET_SIGNATURE):
            yield from parquet.ParquetFile(file).iter_batches(BATCH_ROWS, use_threads=False)
        elif signature.startswith(ARROW_FILE_SIGNATURE):
            reader = ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from ipc.open_stream(file)


def _encode_value(value: Any) -> str:
    """Encode a value that JSON lacks: bytes as their text or else as base64, and a date or a decimal as its string."""
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()  # Impala and older versions of Spark store strings as binary columns.
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()
