"""Which kind of update a run gets, and which of its weights are tables."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

from devplace.devices import CPU, Device
from devplace.distributed import Communicator
from devplace.training.job import Job
from devplace.training.optim.groups import Updater, groups_of
from devplace.training.optim.optimizers import SGD, AdaGrad
from devplace.training.optim.schedules import schedule
from devplace.training.packing import Packing
from devplace.training.task import Task

if TYPE_CHECKING:
    from devplace.training.model.caffe2_source import Caffe2Source
    from devplace.training.optim.following import NetUpdater
    from devplace.training.tables import Tables

# A smaller table is updated whole in about the time that finding its rows takes.
_SPARSE_FROM_ROWS, _SPARSE_FROM_VALUES = 4096, 1 << 18


class Update(NamedTuple):
    tables: "Tables | None"
    updater: "Callable[[Packing], Updater | NetUpdater]"
    """Given how the other weights are laid out."""


def plan_update(job: Job, task: Task, device: Device, steps: int | None, communicator: Communicator) -> Update:
    factor = schedule(job.settings, steps)
    if job.follows_net:
        from devplace.training.optim.following import NetUpdater

        source = cast("Caffe2Source", task.source)
        net = NetUpdater(source.whole, source.replicas, task, job.settings.lr, factor, communicator)
        return Update(net.tables, net.allocated)
    groups, tables = groups_of(task.trainable, job.settings, job.lr), None
    if names := sparse_weights(job, task, device):
        from devplace.training.optim.sparse import SparseUpdater
        from devplace.training.tables import Tables

        tables = Tables(task.model.graph, task.arrays(names), [(name, "") for name in names], communicator)

    def updater(packing: Packing) -> Updater:
        by_place = {where.start: groups[name] for name, where in packing.slices.items()}
        if tables is None:
            return Updater(job.optimizer, job.lr, factor, by_place)
        by_place |= {packing.size + 1 + place: groups[name] for place, name in enumerate(names)}
        return SparseUpdater(job.optimizer, job.lr, factor, by_place, tables)

    return Update(tables, updater)


def sparse_weights(job: Job, task: Task, device: Device) -> list[str]:
    """The tables. A built-in optimizer has some only if it leaves a weight without a gradient as it is."""
    if job.recipe is not None:
        return [name for name in task.trainable.parameters if any(each.table == name for each in job.recipe.lookups)]
    optimizer = job.optimizer
    skips_zeros = type(optimizer) is AdaGrad or (type(optimizer) is SGD and not optimizer.state_names)
    if not skips_zeros or device != CPU or not job.strategy().allows_resident:
        return []
    groups = groups_of(task.trainable, job.settings, job.lr)
    large = [
        name
        for name, array in task.arrays(name for name, group in groups.items() if not group.weight_decay).items()
        if array.size >= _SPARSE_FROM_VALUES and len(array) >= _SPARSE_FROM_ROWS
    ]
    if not large:
        return []
    from devplace.training.tables import lookups

    return [name for name in large if lookups(task.model.graph, name)]
