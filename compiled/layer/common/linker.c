#define _GNU_SOURCE
#include "linker.h"

#include <dlfcn.h>
#include <link.h>
#include <stddef.h>

#if defined(__x86_64__)
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif

UNCHECKED Dlsym libc_dlsym(void) {
#ifdef WRAPS_DLSYM
  static Dlsym known;
  Dlsym found = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (found) return found;
  found = (Dlsym)dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
  if (!found) found = (Dlsym)dlvsym(RTLD_DEFAULT, "dlsym", FIRST_GLIBC);
  __atomic_store_n(&known, found, __ATOMIC_RELAXED);
  return found;
#else
  return dlsym;
#endif
}

/* dlsym goes by its return address, so this must not end in a jump to it. */
UNCHECKED void *after_layer(const char *name) {
  void *volatile found = libc_dlsym()(RTLD_NEXT, name);
  return found;
}

UNCHECKED Dlsym next_dlsym(void) {
  static Dlsym known;
  Dlsym found = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (found) return found;
  found = (Dlsym)after_layer("dlsym");
  __atomic_store_n(&known, found = found ? found : libc_dlsym(), __ATOMIC_RELAXED);
  return found;
}

static Dl_info about(const void *address) {
  Dl_info info;
  return address && dladdr(address, &info) ? info : (Dl_info){0};
}

bool is_in_layer(const void *address) {
  return about(address).dli_fbase == about((void *)is_in_layer).dli_fbase;
}

static bool holds(const struct dl_phdr_info *library, const void *address) {
  for (int i = 0; i < library->dlpi_phnum; i++) {
    const ElfW(Phdr) *part = &library->dlpi_phdr[i];
    if (part->p_type == PT_LOAD && (ElfW(Addr))address - library->dlpi_addr - part->p_vaddr < part->p_memsz)
      return true;
  }
  return false;
}

static int which_is_first(struct dl_phdr_info *library, size_t size, void *address) {
  (void)size;
  return holds(library, (void *)which_is_first) ? -1 : holds(library, address);
}

bool comes_before_layer(const void *address) {
  return dl_iterate_phdr(which_is_first, (void *)address) > 0;
}

void *in_scope_of(const void *caller, const char *name) {
  /* The program itself has the global scope, and must not be opened by its name. */
  const char *file = comes_before_layer(caller) ? NULL : about(caller).dli_fname;
  void *handle = file ? dlopen(file, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  void *found = handle ? libc_dlsym()(handle, name) : NULL;
  if (handle) dlclose(handle);
  return found && !is_in_layer(found) ? found : NULL;
}
