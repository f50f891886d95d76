"""The plan of a run, for `--dry-run`."""

import math
from collections.abc import Sequence
from typing import Any

from devplace.data.sampler import Sampler
from devplace.devices import CPU, FallbackList
from devplace.distributed import Communicator
from devplace.graph import metadata
from devplace.graph.pins import pin_nodes
from devplace.training.job import Job
from devplace.training.task import LOSS, Task


def describe(job: Job, task: Task, hosts: Sequence[int], communicator: Communicator) -> dict[str, Any]:
    """`hosts` has the number of ranks on each host: those of `communicator`, or those that would be started."""
    settings, count = job.settings, sum(hosts)
    task.check_labels(task.dataset, range(len(task.dataset)))
    samplers = [
        Sampler(len(task.dataset), settings.batch_size, settings.accumulate, at, count, None) for at in range(count)
    ]
    steps = settings.steps or (settings.epochs or 1) * samplers[0].steps_per_epoch
    if communicator.size == count:
        places = communicator.allgather((communicator.local_rank, communicator.local_size, communicator.threads))
    else:
        places = [(rank, count, max(1, communicator.threads // count)) for rank in range(count)]
    ranks = []
    for rank, (local_rank, local_size, threads) in enumerate(places):
        sizes = samplers[rank].share_sizes(steps)
        task.require_sizes(sizes)
        own = str(job.device(task.planned_device, local_rank, local_size))
        ranks.append({"rank": rank, "device": own, "threads": settings.threads or threads, "samples": sizes[0]})

    device, strategy = job.device(task.planned_device, 0, hosts[0]), job.strategy()
    shapes = task.shapes(task.trainable.parameters)
    size = sum(map(math.prod, shapes.values()))
    exchange = strategy.plan(size, hosts)
    g = task.sized(samplers[0].share_sizes(1)[0], shapes)
    g.output(LOSS, task.objective.loss(g))
    pinned = {
        (facts.get(metadata.SOURCE_TYPE, node.op_type), facts.get(metadata.SOURCE_OUTPUT, node.name)): reason
        for node, reason in pin_nodes(g.finish(), device, FallbackList(settings.fallback, device)).items()
        for facts in [node.metadata_props]
    }
    return {
        "model": task.source.name,
        "loss": task.objective.description,
        "inputs": {name: str(spec) for name, spec in task.columns.items()},
        "samples": len(task.dataset),
        "steps": steps,
        "steps_per_epoch": samplers[0].steps_per_epoch,
        "optimizer": settings.optimizer,
        "lr": job.lr,
        "parameters": {name: list(shape) for name, shape in shapes.items()},
        "parameter_bytes": 4 * size,
        "frozen": list(task.trainable.frozen),
        "batch_norms": len(task.trainable.batch_norms),
        "dropouts": len(task.masks),
        "ranks": ranks,
        "tuned": settings.tuning and device == CPU,
        "parameters_stay_on_device": job.is_resident(strategy, device),
        "on_cpu": [{"type": kind, "output": name, "reason": reason} for (kind, name), reason in pinned.items()],
        "strategy": exchange.summary,
        "buckets": list(exchange.buckets),
        "bytes_per_step": exchange.bytes_per_step,
    }
