/* The two ways in: symbols for the callers that are linked, and dlsym for those that look them up. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "hooks.h"
#include "linker.h"

#define EXPORT __attribute__((visibility("default")))

enum { INTERNAL_ERROR = 11 }; /* in both families */

/* For linked callers. */

/* A tool that is preloaded after the layer and wraps a call must see all programs as they are. */
static bool is_wrapped(Family family) {
  bool found = false;
  for (Call call = 0; !found && call < CALL_COUNT; call++) {
    void *next = calls[call].family == family ? after_layer(calls[call].name) : NULL;
    found = next && !library_holding(next);
  }
  dlerror();
  return found;
}

static int linked_call(Call call, const void *caller, WORDS) {
  const Library *library = library_of_program(call, a);
  if (library) return rtc_call(library, call, a, b, c, d, e, f);
  Function function = linked_function(call, caller);
  if (!function) return INTERNAL_ERROR;
  if (calls[call].action == CREATE && !is_wrapped(calls[call].family))
    library = library_holding((void *)function);
  return library ? rtc_call(library, call, a, b, c, d, e, f) : function(a, b, c, d, e, f);
}

#define X(family, name, action, output, slot) \
  EXPORT int name(WORDS) { return linked_call(CALL_##name, __builtin_return_address(0), a, b, c, d, e, f); }
RTC_CALLS(X, 0)
#undef X

/* AddressSanitizer would end a program in which another library is loaded before its own. */
EXPORT UNCHECKED const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

#ifdef WRAPS_DLSYM
/* For dlsym. Each library gets functions of its own, which thereby know where they lead. */

#define SLOTS(Y) Y(0) Y(1) Y(2) Y(3) Y(4) Y(5)
#define X(family, name, action, output, slot) \
  static int name##_##slot(WORDS) { return rtc_call(library_in_slot(slot), CALL_##name, a, b, c, d, e, f); }
#define Y(slot) RTC_CALLS(X, slot)
SLOTS(Y)
#undef Y
#undef X

#define X(family, name, action, output, slot) name##_##slot,
#define Y(slot) {RTC_CALLS(X, slot)},
static const Function stand_ins[MAX_LIBRARIES][CALL_COUNT] = {SLOTS(Y)};
#undef Y
#undef X

static Call call_named(const char *name) {
  Call call = 0;
  while (call < CALL_COUNT && strcmp(calls[call].name, name)) call++;
  return call;
}

/* For a symbol that only the layer has. The failed search leaves dlerror a cause to name. */
static void *absent(void *handle, const char *name) {
  (void)handle;
  return after_layer(name);
}

static void *look_up(void *handle, const char *name) {
  const void *caller = __builtin_return_address(0);
  void *volatile found = next_dlsym()(handle, name);
  /* cuda-bindings loads no library if it finds these symbols, so ours must not be found. */
  if (found && is_in_layer(found)) {
    found = after_layer(name);
    if (!found && handle == RTLD_DEFAULT) found = in_scope_of(caller, name);
    if (!found) return absent(handle, name);
  }
  if (!found) return NULL;
  const Library *library = library_holding(found);
  Call call = call_named(name);
  dlerror();
  return library && library->functions[call] == (Function)found ? (void *)stand_ins[library->slot][call] : found;
}

UNCHECKED static bool begins_with(const char *name, const char *prefix) {
  while (*prefix && *name == *prefix) name++, prefix++;
  return !*prefix;
}

/* Returns the function that is to answer, as if the application had called it. */
__attribute__((used)) UNCHECKED Dlsym choose_dlsym(void *handle, const char *name, const void *caller) {
  bool is_ours = name && (begins_with(name, "nvrtc") || begins_with(name, "hiprtc")) &&
                 call_named(name) < CALL_COUNT;
  if (!is_ours) return next_dlsym();
  if (handle != RTLD_NEXT) return look_up;
  return comes_before_layer(caller) && !after_layer(name) ? absent : next_dlsym();
}

/* RTLD_NEXT and RTLD_DEFAULT go by dlsym's return address. Only a jump keeps that the caller's. */
__asm__(".text\n.globl dlsym\n.type dlsym, %function\n.p2align 4\ndlsym:\n.cfi_startproc\n"
#ifdef __x86_64__
        "endbr64\n"
        "mov (%rsp), %rdx\n"
        "sub $24, %rsp\n.cfi_adjust_cfa_offset 24\n"
        "mov %rdi, (%rsp)\n"
        "mov %rsi, 8(%rsp)\n"
        "call choose_dlsym\n"
        "mov (%rsp), %rdi\n"
        "mov 8(%rsp), %rsi\n"
        "add $24, %rsp\n.cfi_adjust_cfa_offset -24\n"
        "jmp *%rax\n"
#else
        "hint 34\n" /* bti c */
        "mov x2, x30\n"
        "stp x29, x30, [sp, -32]!\n.cfi_adjust_cfa_offset 32\n.cfi_rel_offset x30, 8\n"
        "stp x0, x1, [sp, 16]\n"
        "bl choose_dlsym\n"
        "mov x16, x0\n"
        "ldp x0, x1, [sp, 16]\n"
        "ldp x29, x30, [sp], 32\n.cfi_adjust_cfa_offset -32\n.cfi_restore x30\n"
        "br x16\n"
#endif
        ".cfi_endproc\n.size dlsym, . - dlsym\n");
#endif
