"""Which of a detector's outputs are its boxes, scores, classes, masks and keypoints."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from devplace.errors import DataError, UsageError, suggestion
from devplace.tensors import Array, TensorSpec

_REQUIRED = ("boxes", "scores", "classes")
# What an array with a row for each detection must be like to have the role, and the usual names of such outputs.
_ROLES: dict[str, tuple[Callable[[Array], object], str]] = {
    "boxes": (lambda x: x.shape[1:] in ((4,), (5,)), r"box(es)?_nms|^(pred_|detection_)?b?box(es)?$"),
    "classes": (lambda x: x.ndim == 1 and ((x >= 0) & (x == np.floor(x))).all(), "class|label"),
    "scores": (lambda x: x.ndim == 1 and x.dtype.kind == "f", "score|conf"),
    "keypoints": (lambda x: x.ndim == 3 and x.shape[1] == 4, "keypoint|kps"),
    "masks": (lambda x: x.ndim == 4 and x.shape[2] == x.shape[3] and ((x >= 0) & (x <= 1)).all(), "mask"),
    "heatmaps": (lambda x: x.ndim == 4 and x.shape[2] == x.shape[3], "keypoint|kps|heat"),
}
# Outputs of the earlier stages have a row for each proposal, which may be as many as the detections.
_OTHER_STAGES = re.compile("rpn|roi|split|keeps", re.IGNORECASE)


def check_roles(roles: Mapping[str, str], outputs: Mapping[str, TensorSpec]) -> None:
    for role, name in roles.items():
        if role not in _ROLES:
            raise UsageError(f"a detector's output has no role {role!r}. Choose from: {', '.join(_ROLES)}.")
        if name not in outputs:
            raise UsageError(
                f"the model has no output {name!r}.{suggestion(name, outputs) or f' It has {[*outputs]}.'}"
            )


def find_roles(outputs: Mapping[str, Array], given: Mapping[str, str]) -> dict[str, str]:
    """The output for each role. Shapes and values decide, and names where they leave a choice."""
    found: dict[str, str] = {}
    for role, (is_like, usual_names) in _ROLES.items():
        count = len(outputs[found["boxes"]]) if found else None
        fitting = [name for name, x in outputs.items() if x.ndim and count in (None, len(x)) and is_like(x)]
        if role in given:
            if count != 0 and given[role] not in fitting:
                raise DataError(
                    f"the output {given[role]!r} is {TensorSpec.of(outputs[given[role]])}, and its shape or values are "
                    f"not those of {role}. Correct `roles=`."
                )
            found[role] = given[role]
            continue
        free = [name for name in fitting if name not in (*found.values(), *given.values())]
        named = [name for name in free if re.search(usual_names, name, re.IGNORECASE)]
        unnamed = [] if role == "heatmaps" else [name for name in free if not _OTHER_STAGES.search(name)]
        candidates = named or unnamed
        # With no detection, there is nothing to get wrong, and no values to go by.
        if len(candidates) == 1 or (candidates and count == 0):
            found[role] = candidates[0]
        elif candidates or role in _REQUIRED:
            listed = ", ".join(f"{name} is {TensorSpec.of(outputs[name])}" for name in candidates or outputs)
            raise DataError(f"cannot tell which output holds the detector's {role}: {listed}. Name it with `roles=`.")
    return found
