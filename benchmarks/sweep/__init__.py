"""Every operation on the layers of real networks, beside PyTorch, with the worst problems first."""
