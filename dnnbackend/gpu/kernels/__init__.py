"""Our own small kernels: one source each, compiled at run time by hipRTC or NVRTC."""
