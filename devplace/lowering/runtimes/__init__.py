"""The built-in runtimes. Each of their forms answers a fault that was found by running the operator cases there."""

from devplace.lowering.runtimes import opencv, openvino
from devplace.lowering.targets import RUNTIMES

RUNTIMES.add("opencv", opencv.OPENCV)
RUNTIMES.add("openvino", openvino.OPENVINO)
