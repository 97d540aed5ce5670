"""Limits on the sizes that stored metadata may declare, checked before any allocation."""

METADATA_BYTES = 64 * 2**20  # one JSON document, consolidated ones included
ZIP_DIRECTORY_BYTES = 2**30  # about ten million entries
DIMENSIONS = 32
CODECS = 16  # in one list
SHARD_NESTING = 8
GROUP_NESTING = 32
CHUNK_BYTES = 4 * 2**30  # decoded
VARIABLE_CHUNK_BYTES = 2**30  # decoded, where the metadata does not give the size
CHUNKS_PER_SHARD = 2**22
CHUNKS_PER_BAND = 2**20


def stored_bytes(decoded: int) -> int:
    """The most that a compressor may make of `decoded` bytes."""
    return decoded + decoded // 4 + 2**16
