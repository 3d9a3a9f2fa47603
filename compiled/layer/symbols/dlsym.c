/* Stands in front of dlsym. All but a few names go on to the real one, as if the layer were absent. */
#include "../python/triton.h"
#include "../rtc/entry.h"

#define EXPORT __attribute__((visibility("default")))

/* AddressSanitizer would end a program in which another library is loaded before its own. */
EXPORT UNCHECKED const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

#ifdef WRAPS_DLSYM
UNCHECKED static bool begins_with(const char *name, const char *prefix) {
  while (*prefix && *name == *prefix) name++, prefix++;
  return !*prefix;
}

/* Returns the function that is to answer, as if the application had called it. */
__attribute__((used)) UNCHECKED Dlsym choose_dlsym(void *handle, const char *name, const void *caller) {
  if (name && (begins_with(name, "nvrtc") || begins_with(name, "hiprtc")))
    return rtc_dlsym(handle, name, caller);
  if (name && begins_with(name, "PyInit_libtriton")) start_triton_adapter();
  return next_dlsym();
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
