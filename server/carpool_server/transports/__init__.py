"""How bytes reach a protocol. A transport knows nothing of tensors or models."""
