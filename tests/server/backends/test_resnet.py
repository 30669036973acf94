"""The published ResNet-18 weights, in a network defined here because timm needs torchvision."""

import numpy as np
import pytest

from support.backends import load

pytestmark = [pytest.mark.frameworks, pytest.mark.downloads]
torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        shortcut = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)]
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(before, after), Block(after, after))
            for before, after in ((64, 64), (64, 128), (128, 256), (256, 512))
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, images):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


@pytest.fixture(scope="module")
def network():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    net = ResNet18().eval().requires_grad_(False)
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return net


@pytest.fixture(scope="module")
def photographs():
    """scikit-learn's two sample photographs, and one of them mirrored."""
    from sklearn.datasets import load_sample_images

    pixels = np.stack(load_sample_images().images)[:, :, 106:533] / 255
    scaled = torch.tensor((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    images = nn.functional.interpolate(scaled.permute(0, 3, 1, 2), 224, mode="area")
    return torch.cat([images, images[:1].flip(3)]).contiguous()


@pytest.mark.parametrize("filename", ["exported.pt2", "traced.pt", "scripted.pt"])
def test_gives_pytorchs_answers(tmp_path, network, photographs, filename):
    path, example = tmp_path / filename, (photographs[:2],)
    if filename == "exported.pt2":
        batch = ({0: torch.export.Dim("batch")},)
        torch.export.save(torch.export.export(network, example, dynamic_shapes=batch), path)
    elif filename == "traced.pt":
        torch.jit.trace(network, example).save(path)
    else:
        torch.jit.script(network).save(path)
    with load(path, intra_op_threads=2) as session:
        assert (session.spec.why_not_batchable() is None) == (filename != "scripted.pt")
        for rows in (1, 3):
            logits = session.run({"images": photographs[:rows].numpy()})["output"]
            np.testing.assert_allclose(logits, network(photographs[:rows]), atol=1e-4)
    assert logits[0].argmax() != logits[1].argmax()
