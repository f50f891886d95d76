"""A Load of a whole database writes blobs that it does not name, so no analysis of a net can follow it."""

from devplace.net.ops import Net, Op


def loads_everything(op: Op) -> bool:
    """Whether `op` overwrites whichever blobs a database happens to hold."""
    return op.type == "Load" and bool(op.args.get("load_all"))


def hidden_weights(net: Net, init: Net) -> str | None:
    """Why the weights of these nets are not what their fills say, and what to do about it; None if they are."""
    load = next((op for op in (*net.walk(), *init.walk()) if loads_everything(op)), None)
    if load is None:
        return None
    databases = load.args.get("dbs") or load.args.get("db") or "a database"
    remedy = "Pass that checkpoint with `init=`, in place of the init net"
    if any(op is load for op in net.walk()):
        remedy = "Delete that operator from the net, and pass the checkpoint with `init=`"
    return (
        f"a Load operator takes any of the weights from {databases!r:.200}, "
        f"and a file that a net names is never opened. {remedy}."
    )
