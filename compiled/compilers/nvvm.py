"""What NVIDIA's compiler has in common, whether it runs in NVRTC or in the OpenCL driver."""

# How the names of the variables that can steer it begin.
NVVM_VARIABLES = (
    b"NVVM_",
    b"NV_NVVM_",
    b"LIBNVVM_",
    b"FINALIZER_",
    b"CAN_FINALIZE_",
    b"LLVM_OVERRIDE_PRODUCER",
)
