"""Writes loudness/model.onnx: a recurrent cell that follows how loud the audio has been."""

from pathlib import Path

import onnx
import onnx.parser

MODEL = """
<ir_version: 10, opset_import: ["": 21]>
loudness (float[N, samples] audio, float[N, 1] h) => (float[N, 1] level, float[N, 1] h_next)
<int64[1] time = {1}, float kept = {0.5}>
{
    squares = Mul(audio, audio)
    power = ReduceMean(squares, time)
    both = Add(h, power)
    h_next = Mul(both, kept)
    level = Sqrt(h_next)
}
"""

if __name__ == "__main__":
    onnx.save(onnx.parser.parse_model(MODEL), Path(__file__).parent / "loudness" / "model.onnx")
