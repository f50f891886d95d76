"""Event files for TensorBoard."""

from importlib.util import find_spec

from devplace.errors import UsageError
from devplace.files import writing_to
from devplace.training.run import Callback, Run

EVENTS = "tensorboard"


def require_tensorboard() -> None:
    if find_spec("tensorboardX") is None:
        raise UsageError("`tensorboard=True` needs tensorboardX. Install devplace with its extra 'tensorboard'.")


class TensorBoard(Callback):
    def on_start(self, run: Run) -> None:
        from tensorboardX import SummaryWriter

        with writing_to(run.folder / EVENTS):
            # What an earlier launch logged after its last checkpoint is hidden.
            self._writer = SummaryWriter(str(run.folder / EVENTS), purge_step=run.step + 1, flush_secs=10)

    def on_step(self, run: Run) -> None:
        for name, value in {"loss": run.loss, "lr": run.lr, **run.measures}.items():
            tag = f"validation/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"training/{name}"
            self._writer.add_scalar(tag, value, run.step)

    def on_end(self, run: Run) -> None:
        self._writer.close()
