"""The keys under which ONNX nodes carry their origin and their placement."""

SOURCE_TYPE = "devplace.op_type"
"""The type of the operator that the node came from."""
SOURCE_NAME = "devplace.op_name"
"""That operator's name, where it has one."""
SOURCE_OUTPUT = "devplace.op_output"
"""That operator's first output, which identifies it where it has no name."""

DEVICE = "devplace.device"
"""The planned device, such as `cuda:0` or `cpu`. Absent where nothing was planned."""
LAYER_ANNOTATION = "layer_ann"
"""ONNX Runtime's own key. It is `cpu` on the nodes that must stay off the accelerator."""
PIN_KEYS = (DEVICE, LAYER_ANNOTATION)

DETECTOR = "devplace.detector"
"""On a model: JSON with the number of object `classes` that it detects, and the number of the `first_class`."""

STOP_GRADIENT = "devplace.stop_gradient"
"""Set to `1` on an Identity that gradients do not pass. Clean-up keeps such a node."""
GLOBAL_SUM = "devplace.global_sum"
"""Set to `1` on an Identity that stands for the sum of its input over all ranks. Clean-up keeps such a node."""
FULL_PRECISION = "devplace.full_precision"
"""Set to `1` on a node that stays in float32 when the graph's products are computed in float16."""
