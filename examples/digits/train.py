"""Trains the bundled classifier, and writes model.onnx and samples.npz beside this file.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, UCI Machine Learning Repository, CC BY 4.0): 8x8 images with values from 0 to 16.
"""

from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent

pixels, labels = load_digits(return_X_y=True)
train_pixels, test_pixels, train_labels, test_labels = train_test_split(
    pixels.astype(np.float32), labels, test_size=200, random_state=0, stratify=labels
)
classifier = MLPClassifier((256, 128), alpha=0.01, random_state=0).fit(train_pixels, train_labels)
print(f"held-out accuracy: {classifier.score(test_pixels, test_labels):.3f}")

model = to_onnx(
    classifier, initial_types=[("pixels", FloatTensorType([None, 64]))], options={"zipmap": False}
)
(HERE / "model.onnx").write_bytes(model.SerializeToString())
np.savez_compressed(HERE / "samples.npz", pixels=test_pixels)
np.save(HERE / "labels.npy", test_labels)
