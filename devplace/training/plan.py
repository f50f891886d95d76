"""What was concluded about a run, as plain data: for a dry run, and for the start of a real one."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from devplace import kernels
from devplace.devices import Device, FallbackList
from devplace.distributed import Communicator, Plan
from devplace.errors import DeviceError
from devplace.graph import metadata
from devplace.graph.pins import pin_nodes
from devplace.runtime.ort import providers
from devplace.training.job import Job
from devplace.training.objective.building import MEANS
from devplace.training.optim.groups import groups_of
from devplace.training.optim.updaters import plan_update, sparse_weights
from devplace.training.passes.shapes import with_shapes
from devplace.training.programs import has_own_memory, is_tuned
from devplace.training.task import Task

if TYPE_CHECKING:
    from devplace.training.feeds import Feed
    from devplace.training.model.caffe2_source import Caffe2Source


def describe_task(job: Job, task: Task) -> dict[str, Any]:
    trainable, groups = task.trainable, groups_of(task.trainable, job.settings, job.lr)
    shapes = task.shapes(trainable.parameters)
    known = task.shapes(name for name in trainable.roles if name in task.model.graph.initializers)
    return {
        "model": task.source.name,
        "loss": task.objective.description,
        "loss_conclusions": list(task.objective.conclusions),
        "inputs": {name: str(task.layouts[name].fed_spec(spec)) for name, spec in task.columns.items()},
        "layouts": {
            name: layout._asdict() | {"axis": layout.axis % len(spec.shape or [1])}
            for name, spec in task.columns.items()
            if not (layout := task.layouts[name]).is_plain
        },
        "classes": list(task.dataset.classes),
        "optimizer": job.settings.optimizer,
        "lr": job.lr,
        "recipe": _recipe(job, task),
        "parameters": {name: list(shape) for name, shape in shapes.items()},
        "parameter_bytes": 4 * sum(map(math.prod, shapes.values())),
        "frozen": list(trainable.frozen),
        "weights": [
            {"name": name, "shape": list(known.get(name, ())), "role": role.status, "reason": role.reason}
            | {"other_names": [other for other in role.names if other != name]}
            | (groups[name]._asdict() if name in groups else {})
            for name, role in trainable.roles.items()
        ],
        "batch_norms": len(trainable.batch_norms),
        "dropouts": len(task.dropouts),
    }


def _recipe(job: Job, task: Task) -> list[str]:
    if job.recipe is None:
        return []
    from devplace.net.recipes.describing import describe

    return describe(cast("Caffe2Source", task.source).whole, job.recipe)


def describe_data(job: Job, task: Task, feed: "Feed", validation: "Feed | None", steps: int | None) -> dict[str, Any]:
    items = getattr(feed, "items", None)
    return {
        "data": feed.description,
        "samples": feed.count,
        "validation_samples": None if validation is None else validation.count,
        "unused": [
            name for name in feed.samples.columns if all(name != key.rpartition("/")[2] for key in task.columns)
        ],
        "padding": {} if items is None else dict.fromkeys(task.columns, 0) | items.padding(task),
        "steps": steps,
        "steps_per_epoch": feed.steps_per_epoch(job.settings.accumulate),
    }


def describe_ranks(
    job: Job, task: Task, sizes: Sequence[int], hosts: Sequence[int], communicator: Communicator
) -> dict[str, Any]:
    """`hosts` has the number of ranks on each host: those of `communicator`, or those that would be started."""
    settings, count = job.settings, sum(hosts)
    if communicator.size == count:
        places = communicator.allgather((communicator.local_rank, communicator.local_size, communicator.threads))
    else:
        places = [(rank, count, max(1, communicator.threads // count)) for rank in range(count)]
    ranks = [
        {"rank": rank, "device": str(job.device(task.planned_device, local_rank, local_size))}
        | {"threads": settings.threads or threads, "samples": sizes[rank]}
        for rank, (local_rank, local_size, threads) in enumerate(places)
    ]
    device, strategy = job.device(task.planned_device, 0, hosts[0]), job.strategy()
    tables = sparse_weights(job, task, device)
    dense = task.shapes(name for name in task.trainable.parameters if name not in tables)
    exchange = strategy.plan(sum(map(math.prod, dense.values())), hosts)
    model = with_shapes(task.model, {}, [MEANS], task.trainable.parameters).finish()
    pinned = {
        (facts.get(metadata.SOURCE_TYPE, node.op_type), facts.get(metadata.SOURCE_OUTPUT, node.name)): reason
        for node, reason in pin_nodes(model, device, FallbackList(settings.fallback, device)).items()
        for facts in [node.metadata_props]
    }
    plan = {
        "ranks": ranks,
        "tuned": is_tuned(settings, device),
        "kernels": kernels.describe() if is_tuned(settings, device) else None,
        "precision": settings.precision,
        "parameters_stay_on_device": False,
        "on_cpu": [{"type": kind, "output": name, "reason": reason} for (kind, name), reason in pinned.items()],
        "sparse": tables,
    }
    if has_own_memory(device):
        exchange, facts = _on_device(job, task, device, sizes[0], hosts, exchange)
        plan |= facts
    return plan | {
        "strategy": exchange.summary,
        "buckets": list(exchange.buckets),
        "bytes_per_step": exchange.bytes_per_step,
    }


def _on_device(
    job: Job, task: Task, device: Device, size: int, hosts: Sequence[int], exchange: Plan
) -> tuple[Plan, dict[str, Any]]:
    """Loads the training graph, where the device is there, and allocates nothing for it."""
    from devplace.training.device.programs import DevicePrograms

    update = plan_update(job, task, device, 1, Communicator())
    programs = DevicePrograms(task, job.settings, device, job.generator_for(device), 1, sum(hosts), update.tables)
    packing = programs.packings(task.fed_shapes(task.batch if isinstance(task.batch, int) else size or 1))["parameters"]
    resident = programs.mirror.resident_strategy(job, update.updater(packing), packing, None)
    programs.divide(overlaps=resident is not None and resident.would_overlap(packing.size, hosts))
    if resident is not None:
        resident.bucket_starts = programs.ready_from or (0,)
        exchange = resident.plan(packing.size, hosts)
    try:
        providers.require(device)
    except DeviceError:
        return exchange, programs.mirror.describe(hosts) | {"copied_bytes": None}
    return exchange, programs.placement(programs.unbound(programs.usual_stages(), is_training=True), hosts)
