"""Live CUDA modules and kernels."""
