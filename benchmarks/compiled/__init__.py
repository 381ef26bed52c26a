"""Stock models through `torch.compile(backend="dnnbackend")`, beside Inductor and eager PyTorch."""
