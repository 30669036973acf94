"""One JPEG of a dark digit on light paper to the classifier's 8 x 8 values, from 0 to 16."""

import io

import numpy as np
from PIL import Image, ImageOps

from carpool_server import InvalidInput, TensorSpec

MAX_PIXELS = 64_000_000


class Model:
    inputs = {"jpeg": TensorSpec("bytes", ())}
    outputs = {"pixels": TensorSpec("float32", (64,))}

    def run(self, jpeg):
        try:
            image = Image.open(io.BytesIO(jpeg.item()), formats=["JPEG"])
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            grey = ImageOps.exif_transpose(image).convert("L")
        except Image.DecompressionBombError:
            raise InvalidInput(f"the image has more than {MAX_PIXELS:,} pixels") from None
        except OSError:
            raise InvalidInput("this is not a whole JPEG image") from None
        paper = np.asarray(grey.resize((8, 8), Image.Resampling.BOX), np.float32) / 255
        return {"pixels": 16 * (1 - paper).ravel()}
