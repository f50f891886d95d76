"""Starting a run's ranks again after one of them was lost."""

import os
import warnings
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from typing import TypeVar

from devplace.distributed import RankLost
from devplace.distributed.environment import JOB_FOLDER
from devplace.errors import DevplaceWarning, UsageError

T = TypeVar("T")


def check_restarts(max_restarts: int, starts_ranks: bool) -> None:
    if not isinstance(max_restarts, Integral) or max_restarts < 0:
        raise UsageError(f"`max_restarts=` is {max_restarts!r}. Give a whole number from 0 up.")
    # The ranks that the command line starts see its options again.
    if max_restarts and not starts_ranks and JOB_FOLDER not in os.environ:
        raise UsageError(
            "`max_restarts=` restarts the ranks that `ranks=` starts, so it needs 2 or more of them. "
            "Under a launcher, have the scheduler requeue the job with `resume=True`."
        )


def with_restarts(attempt: Callable[[bool], T], folder: Path, max_restarts: int, *, overwrite: bool) -> T:
    """Call `attempt` until no rank is lost. Its argument says to resume, whatever the user asked for at first."""
    if not max_restarts:
        return attempt(False)
    from devplace.training.callbacks.folder import FILES, checkpoint_version

    earlier = checkpoint_version(folder)
    was_free = not overwrite and not any((folder / name).exists() for name in FILES)
    resumes = False
    for number in range(1, max_restarts + 1):
        try:
            return attempt(resumes)
        except RankLost as error:
            saved = checkpoint_version(folder)
            # An earlier run that this one was to replace, or to leave alone, must not be taken up.
            resumes = was_free or saved not in (None, earlier)
            where = "the last checkpoint" if saved not in (None, earlier) else "where this launch began"
            cause = str(error).partition(". ")[0]
            warnings.warn(f"{cause}. Restart {number} of {max_restarts}, from {where}.", DevplaceWarning, stacklevel=3)
    return attempt(resumes)
