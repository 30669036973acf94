"""Infinity's own command, with ONNX Runtime held to one thread, which it has no setting for."""

import onnxruntime


class OneThread(onnxruntime.InferenceSession):
    def __init__(self, model, sess_options=None, *others, **named):
        sess_options = sess_options or onnxruntime.SessionOptions()
        sess_options.intra_op_num_threads = 1
        super().__init__(model, sess_options, *others, **named)


if __name__ == "__main__":
    onnxruntime.InferenceSession = OneThread
    from infinity_emb.cli import cli

    cli()
