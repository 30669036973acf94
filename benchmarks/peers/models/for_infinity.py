"""Infinity's own command, with ONNX Runtime held to one thread, which it has no setting for."""

import os

import onnxruntime
from torch.onnx import symbolic_opset14
from torch.onnx._internal.torchscript_exporter import symbolic_opset14 as moved


class OneThread(onnxruntime.InferenceSession):
    def __init__(self, model, sess_options=None, *others, **named):
        sess_options = sess_options or onnxruntime.SessionOptions()
        sess_options.intra_op_num_threads = 1
        super().__init__(model, sess_options, *others, **named)


if __name__ == "__main__":
    onnxruntime.InferenceSession = OneThread
    # Optimum imports private helpers that PyTorch has since moved. It uses them only to export.
    symbolic_opset14.__getattr__ = lambda name: getattr(moved, name)
    from infinity_emb.cli import cli

    os.chdir(os.environ["BENCH_MODEL"])  # It finds a local ONNX file only by a relative path.
    cli()
