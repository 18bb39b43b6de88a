"""Running an exported model, and reading its inputs and outputs."""

import onnx
import onnxruntime


def run(path, **inputs):
    session = onnxruntime.InferenceSession(str(path))
    return dict(
        zip((x.name for x in session.get_outputs()), session.run(None, inputs), strict=True)
    )


def signature(path):
    graph = onnx.load(path).graph
    return {
        x.name: (x.type.tensor_type.elem_type, [d.dim_value for d in x.type.tensor_type.shape.dim])
        for x in (*graph.input, *graph.output)
    }
