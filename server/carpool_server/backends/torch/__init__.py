"""PyTorch archives and TorchScript."""
