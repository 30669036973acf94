"""Reads the digit in each JPEG file, or in ten that it makes from held-out samples."""

import argparse
import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from carpool_client import CarpoolError, Client

SAMPLES = Path(__file__).parent.parent / "digits" / "samples.npz"


def as_jpeg(pixels: np.ndarray) -> bytes:
    """Draws one sample as dark ink on white, 64 pixels square."""
    paper = np.round(255 * (1 - pixels.reshape(8, 8) / 16)).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(paper).resize((64, 64), Image.Resampling.NEAREST).save(file, "JPEG")
    return file.getvalue()


def images_in(files: list[Path]) -> dict[str, bytes]:
    if files:
        return {str(file): file.read_bytes() for file in files}
    samples = np.load(SAMPLES)["pixels"][:10]
    return {f"sample {number}": as_jpeg(pixels) for number, pixels in enumerate(samples)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--server", default="localhost:8500")
    arguments = parser.parse_args()
    try:
        images = images_in(arguments.files)
        with Client(arguments.server) as client:
            out = client.run("read_digits", {"jpeg": list(images.values())})
    except (OSError, CarpoolError) as error:
        sys.exit(str(error))
    for name, label, chances in zip(images, out["label"], out["probabilities"], strict=True):
        print(f"{name}: {label} ({chances.max():.0%})")


if __name__ == "__main__":
    main()
