"""dnnbackend beside PyTorch, in one process. docs/performance.md has the method and the results."""
