#define _GNU_SOURCE
#include "triton.h"

#include <dlfcn.h>

#include "../common/link.h"
#include "../common/linker.h"

/* The path is from the layer's folder, in which build.py runs the compiler. */
__asm__(".pushsection .rodata\n"
        "adapter_source:\n"
        ".incbin \"../adapters/triton.py\"\n"
        ".byte 0\n"
        ".popsection\n");
extern const char adapter_source[] __attribute__((visibility("hidden")));

enum { FILE_INPUT = 257 };

/* These functions belong to Python's stable ABI. */
void start_triton_adapter(void) {
  static bool started;
  if (link_disabled() || __atomic_exchange_n(&started, true, __ATOMIC_RELAXED)) return;
  void *(*compile)(const char *, const char *, int) = libc_dlsym()(RTLD_DEFAULT, "Py_CompileString");
  void *(*import)(const char *, void *) = libc_dlsym()(RTLD_DEFAULT, "PyImport_ExecCodeModule");
  void (*release)(void *) = libc_dlsym()(RTLD_DEFAULT, "Py_DecRef");
  void (*clear_error)(void) = libc_dlsym()(RTLD_DEFAULT, "PyErr_Clear");
  if (!compile || !import || !release || !clear_error) return;
  void *code = compile(adapter_source, "<compiled's adapter for Triton>", FILE_INPUT);
  if (code) release(import("_compiled_triton", code));
  release(code);
  clear_error();
}
