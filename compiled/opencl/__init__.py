"""Live OpenCL programs and kernels, and the caches that hold them in a process."""
