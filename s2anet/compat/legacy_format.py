"""Repacks a checkpoint from torch's legacy format (before 1.6) into its zip format.

The S2A-Net authors' published weights have the legacy format, which torch 2.16 does not load under
`weights_only=True`. Repacking only scans pickle opcodes and copies bytes. Nothing is unpickled
here, so the result must still pass torch's restricted unpickler.

A legacy file is five pickles (magic number, protocol version, system information, the object, the
storage keys), and then each storage as an int64 element count followed by its bytes.
"""

import pickle
import pickletools
from io import BytesIO
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from torch.serialization import MAGIC_NUMBER

LEGACY_HEADER = pickle.dumps(MAGIC_NUMBER, protocol=2)
STORAGE_TYPES = {  # by element size in bytes
    1: ("Bool", "Byte", "Char"),
    2: ("Half", "BFloat16", "Short"),
    4: ("Float", "Int"),
    8: ("Double", "Long"),
}
ELEMENT_BYTES = {f"torch {t}Storage": size for size, types in STORAGE_TYPES.items() for t in types}


def is_legacy_checkpoint(path: Path) -> bool:
    """Return whether the file `path` starts with the legacy format's magic number."""
    with path.open("rb") as file:
        return file.read(len(LEGACY_HEADER)) == LEGACY_HEADER


def repack_as_zip(data: bytes) -> BytesIO:
    """Return the legacy checkpoint `data` as a zip archive that `torch.load` can read."""
    source, result = BytesIO(data), BytesIO()
    for _ in range(3):  # the header
        list(pickletools.genops(source))
    object_pickle, element_bytes = _convert_object_pickle(source, data)
    keys = [argument for _, argument, _ in pickletools.genops(source) if isinstance(argument, str)]
    if sorted(keys) != sorted(element_bytes):
        raise ValueError("the stored storages are not those that the tensors refer to")
    with ZipFile(result, "w") as archive:
        archive.writestr("archive/version", "3")
        archive.writestr("archive/data.pkl", object_pickle)
        for key in keys:
            byte_count = int.from_bytes(source.read(8), "little") * element_bytes[key]
            if byte_count > len(data) - source.tell():
                raise ValueError(f"the storage {key} is truncated")
            archive.writestr(f"archive/data/{key}", source.read(byte_count))
    result.seek(0)
    return result


def _convert_object_pickle(source: BytesIO, data: bytes) -> tuple[bytes, dict[str, int]]:
    """Read one pickle from `source`, a stream over `data`, and convert its storage IDs.

    A legacy storage ID is ("storage", type, key, device, element count, None). The zip format
    omits the None.

    Returns:
        The converted pickle, and the element size in bytes by storage key.
    """
    chunks: list[bytes] = []
    operations: list[tuple[int, Any]] = []  # the chunk index and argument of each, except for PUTs
    memo: dict[Any, Any] = {}
    element_bytes = {}
    for opcode, argument, position in pickletools.genops(source):
        chunks.append(data[position : source.tell()])
        if opcode.name == "BINPERSID":
            (_, storage_type), (_, key), _, _, (view_index, _), _ = operations[-6:]
            if chunks[view_index] != pickle.NONE:
                raise ValueError("storage views are unsupported")
            chunks[view_index] = b""
            element_bytes[key] = ELEMENT_BYTES[storage_type]
        if opcode.name.endswith("PUT"):
            memo[argument] = operations[-1][1]
        else:
            value = memo[argument] if opcode.name.endswith("GET") else argument
            operations.append((len(chunks) - 1, value))
    return b"".join(chunks), element_bytes
