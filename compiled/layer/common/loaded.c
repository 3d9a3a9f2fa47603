#define _GNU_SOURCE
#include "loaded.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef struct Known {
  const void *address;
  Buffer encoded;
  struct Known *next;
} Known;

/* The kernel ends the name of a file that was replaced with " (deleted)", which no file has. */
static void put_loaded_file(Buffer *out, const char *path) {
  struct stat status;
  bool exists = !stat(path, &status);
  put_map(out, exists ? 4 : 1);
  put_text(out, "path");
  put_bytes(out, path, strlen(path));
  if (!exists) return;
  put_text(out, "size");
  put_number(out, (uint64_t)status.st_size);
  put_text(out, "modified");
  put_number(out, status.st_mtime > 0 ? (uint64_t)status.st_mtime : 0);
  put_text(out, "inode");
  put_number(out, status.st_ino);
}

static void describe(Buffer *out, const void *const addresses[static MAX_LOADED]) {
  char *paths[MAX_LOADED] = {0}, *line = NULL;
  size_t room = 0;
  uint32_t count = 0;
  FILE *maps = fopen("/proc/self/maps", "re");
  while (maps && getline(&line, &room, maps) > 0) {
    uintptr_t start, end;
    const char *path = strchr(line, '/');
    if (!path || sscanf(line, "%" SCNxPTR "-%" SCNxPTR, &start, &end) != 2) continue;
    for (int i = 0; i < MAX_LOADED; i++)
      if (!paths[i] && (uintptr_t)addresses[i] - start < end - start) {
        count += (paths[i] = strndup(path, strcspn(path, "\n"))) != NULL;
        break; /* The other addresses in this file need no entry of their own. */
      }
  }
  if (maps) fclose(maps);
  free(line);
  put_array(out, count);
  for (int i = 0; i < MAX_LOADED; i++) {
    if (paths[i]) put_loaded_file(out, paths[i]);
    free(paths[i]);
  }
}

void put_loaded_files(Buffer *out, const void *const addresses[static MAX_LOADED]) {
  static Known *all; /* It only grows, so it needs no lock. */
  Known *known = __atomic_load_n(&all, __ATOMIC_ACQUIRE);
  while (known && known->address != addresses[0]) known = known->next;
  if (!known && (known = calloc(1, sizeof *known))) {
    known->address = addresses[0];
    describe(&known->encoded, addresses);
    while (!__atomic_compare_exchange_n(&all, &known->next, known, false, __ATOMIC_RELEASE,
                                        __ATOMIC_RELAXED))
      continue;
  }
  if (known) put_encoded(out, &known->encoded);
  else out->failed = true;
}
