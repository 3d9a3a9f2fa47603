/* Preloaded, it appends "NAME<tab>LIBRARY" to the file $TRACE_TO for each variable that is read. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static char *look_up(const char *name) {
  size_t size = strlen(name);
  for (char **item = environ; item && *item; item++)
    if (!strncmp(*item, name, size) && (*item)[size] == '=') return *item + size + 1;
  return NULL;
}

static char *traced(const char *name, const void *caller) {
  Dl_info reader;
  int file = open(look_up("TRACE_TO"), O_WRONLY | O_APPEND | O_CREAT, 0600);
  dprintf(file, "%s\t%s\n", name, dladdr(caller, &reader) ? reader.dli_fname : "unknown");
  close(file);
  return look_up(name);
}

char *getenv(const char *name) { return traced(name, __builtin_return_address(0)); }
char *secure_getenv(const char *name) { return traced(name, __builtin_return_address(0)); }
