"""Runs an ONNX model with ONNX Runtime."""

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from paceline.core.rows import Array

ERRORS = Fail, InvalidArgument, RuntimeException
_LOG_NOTHING = 4  # A failure is raised as well.


def run(model: bytes, inputs: dict[str, Array]) -> dict[str, Array]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _LOG_NOTHING
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))
