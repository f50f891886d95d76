"""ONNX Runtime itself. The other modules take it from here, so that it is never imported with telemetry on."""

import os
import re
import sys

# Official builds report to their vendor unless this is set before the import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_imported_by_the_user = "onnxruntime" in sys.modules

import onnxruntime as ort  # noqa: E402

if not _imported_by_the_user:
    ort.set_default_logger_severity(3)  # It warns of routine matters whenever a provider starts.

__all__ = ["failing_node", "ort", "plain_message"]

_NODE = re.compile(
    r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: "
    r"|Node \((.*?)\) Op \(\w+\) "
    r"|(?<= node) with name '(.*?)'"
)
_STATUS = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Error in execution: |Load model from .*? failed:")
_SOURCE_LINE = re.compile(
    r"\S+\.(?:cc|h|cu|cpp):\d+ (?:[\w:<>,*&~ ]*?::[^(]+\(.*?\)(?: const)?(?: \[with .*?\])? |\w+ )?"
)


def failing_node(error: Exception) -> tuple[str, str]:
    """The name and the kernel of the innermost node that an error of ONNX Runtime blames, each empty if unknown."""
    return next((("".join(names), kernel) for kernel, *names in reversed(_NODE.findall(str(error)))), ("", ""))


def plain_message(error: Exception) -> str:
    """The error's text without status codes and places in ONNX Runtime's C++ source."""
    text = _SOURCE_LINE.sub("", _NODE.sub("", _STATUS.sub("", str(error))))
    return " ".join(text.split()).rstrip(".") or type(error).__name__
