/* Brings the Triton adapter into an application's Python, whatever its paths and flags. */
#ifndef COMPILED_PYTHON_TRITON_H
#define COMPILED_PYTHON_TRITON_H

/* For the moment at which Python looks up the entry of Triton's extension, with its lock held. */
void start_triton_adapter(void);

#endif
