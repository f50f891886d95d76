"""How much a file may ask for. Each limit is far above real nets, and docs/formats.md states it."""

MAX_PARTS = 1_000_000
"""Operators, arguments and nested nets in one file."""
MAX_NESTING = 24
"""Nets inside nets."""
MAX_TEXT_STRUCTURE = 32 << 20
"""Characters of a text net, apart from its strings and its lists of numbers."""
MAX_RANK = 32
MAX_FILL_BYTES = 8 << 30
"""One constant or random fill. A few bytes of a file can ask for any size."""
MAX_FILLED_BYTES = 32 << 30
"""All the constant and random fills of a model."""
MAX_INFLATED_BYTES = 8 << 30
"""What a compressed file of weights may unpack to."""
