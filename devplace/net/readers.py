"""The operators that bring data into a net from a database or a queue."""

from devplace.net.ops import Net

READER_OPS = frozenset(
    {
        "TensorProtosDBInput",
        "ImageInput",
        "VideoInput",
        "DequeueBlobs",
        "SafeDequeueBlobs",
        "WeightedSampleDequeueBlobs",
        "DequeueRebatchingQueue",
        "ReadNextBatch",
        "ReadRandomBatch",
        "TextFileReaderRead",
    }
)


def reader_outputs(net: Net) -> list[str]:
    """The blobs that reader operators write, in order. A dataset feeds them instead."""
    return list(dict.fromkeys(blob for op in net.ops if op.type in READER_OPS for blob in op.outputs))
