/* The calls of NVRTC and HIP RTC that the layer stands in front of. */
#ifndef COMPILED_RTC_API_H
#define COMPILED_RTC_API_H

#include <stdint.h>

typedef enum { CUDA, HIP } Family;
typedef enum { CREATE, DESTROY, COMPILE_PROGRAM, ADD_NAME, GET_NAME, SET_CALLBACK, GET, GET_SIZE } Action;

#define OUTPUT(X, family, prefix, kind, slot)             \
  X(family, prefix##Get##kind, GET, #kind, slot)          \
  X(family, prefix##Get##kind##Size, GET_SIZE, #kind, slot)

#define COMMON_CALLS(X, family, prefix, slot)                    \
  X(family, prefix##CreateProgram, CREATE, "", slot)             \
  X(family, prefix##DestroyProgram, DESTROY, "", slot)           \
  X(family, prefix##CompileProgram, COMPILE_PROGRAM, "", slot)   \
  X(family, prefix##AddNameExpression, ADD_NAME, "", slot)       \
  X(family, prefix##GetLoweredName, GET_NAME, "", slot)          \
  OUTPUT(X, family, prefix, ProgramLog, slot)

/* X takes the family, the function, its action, the kind of its output, and `slot` as it is. */
#define RTC_CALLS(X, slot)                                                       \
  COMMON_CALLS(X, CUDA, nvrtc, slot)                                             \
  X(CUDA, nvrtcSetFlowCallback, SET_CALLBACK, "", slot)                          \
  OUTPUT(X, CUDA, nvrtc, PTX, slot) OUTPUT(X, CUDA, nvrtc, CUBIN, slot)          \
  OUTPUT(X, CUDA, nvrtc, LTOIR, slot) OUTPUT(X, CUDA, nvrtc, NVVM, slot)         \
  OUTPUT(X, CUDA, nvrtc, OptiXIR, slot) OUTPUT(X, CUDA, nvrtc, TileIR, slot)     \
  COMMON_CALLS(X, HIP, hiprtc, slot)                                             \
  OUTPUT(X, HIP, hiprtc, Code, slot) OUTPUT(X, HIP, hiprtc, Bitcode, slot)

#define X(family, name, action, output, slot) CALL_##name,
typedef enum { RTC_CALLS(X, 0) CALL_COUNT } Call;
#undef X

typedef struct {
  Family family;
  const char *name;
  Action action;
  const char *output;
} CallInfo;

extern const CallInfo calls[CALL_COUNT];

/* Each call takes at most six pointers or integers, which travel in registers, and returns a
 * status. So one type of function serves for all of them. */
typedef uintptr_t Word;
#define WORDS Word a, Word b, Word c, Word d, Word e, Word f
typedef int (*Function)(WORDS);

#endif
