"""A PlanDef, which holds several nets and the order in which they run, as one net and its init net."""

import warnings
from dataclasses import replace

from devplace.errors import DevplaceWarning, FileError, suggestion
from devplace.net.layers import layer_weights
from devplace.net.ops import Net
from devplace.net.schedule import Schedule
from devplace.net.versions import net_effects


def take_net(schedule: Schedule, name: str | None, what: str) -> tuple[Net, Net]:
    """The net of that name, or the only one that does not merely set up others; and the set-up that precedes it."""
    by_name = {net.name: net for net in schedule.nets}
    if len(by_name) < len(schedule.nets):
        raise FileError(f"{what} is a PlanDef in which two nets have one name, which Caffe2 refuses. Rename one.")
    order = [each for each in dict.fromkeys([*(each for each, _ in schedule.runs), *by_name]) if each in by_name]
    if not order:
        raise FileError(f"{what} is a PlanDef with no nets. Export it again.")
    setup = _setup_nets([by_name[each] for each in order], {each for each, again in schedule.runs if again})
    choices = [each for each in order if each not in setup] or order[-1:]
    listed = ", ".join(map(repr, choices[:8])) + ", ..." * (len(choices) > 8)
    if name is None and len(choices) > 1:
        raise FileError(
            f"{what} is a PlanDef with several nets: {listed}. Choose one with `net=`. "
            "`devplace edit PLAN --net NAME -o FOLDER` saves it for the other commands."
        )
    name = choices[0] if name is None else name
    if name not in by_name:
        raise FileError(f"{what} has no net {name!r}.{suggestion(name, by_name) or f' Choose one of: {listed}.'}")
    earlier = [by_name[each] for each in order[: order.index(name)]]
    _warn_of_other_writers(by_name[name], [net for net in earlier if net.name not in setup], what)
    return by_name[name], _in_sequence([net for net in earlier if net.name in setup])


def _setup_nets(nets: list[Net], repeated: set[str]) -> set[str]:
    """Those that run once, have no layers, and read only what others of their kind made."""
    made: set[str] = set()
    found = set()
    for net in nets:
        touched = net_effects(net)
        if net.name not in repeated and made.issuperset(touched.reads) and not layer_weights(net):
            found.add(net.name)
            made.update(touched.writes)
    return found


def _warn_of_other_writers(chosen: Net, earlier: list[Net], what: str) -> None:
    read = net_effects(chosen).reads
    for net in earlier:
        written = set(net_effects(net).writes)
        if blob := next((blob for blob in read if blob in written), None):
            warnings.warn(
                f"{what} runs {net.name!r} before {chosen.name!r}, and that writes {blob!r}. It is left out, so "
                "weights keep their first values. Pass trained ones with `init=`.",
                DevplaceWarning,
                stacklevel=5,
            )


def _in_sequence(nets: list[Net]) -> Net:
    if len(nets) == 1:
        return nets[0]
    ops = (replace(op, device_option=op.device_option or net.device_option) for net in nets for op in net.ops)
    return Net(tuple(ops), name=nets[0].name if nets else "")
