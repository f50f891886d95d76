"""Keeping Python's cycle collector from dominating work on large graphs."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Importing and building graphs make many objects that live on, and each collection would walk them all again."""
    earlier = gc.get_threshold()
    is_raised = 0 < earlier[0] < _OBJECTS_BETWEEN_COLLECTIONS
    if is_raised:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        # Only the block that raised it restores it, so blocks on several threads can end in any order.
        if is_raised:
            gc.set_threshold(*earlier)
