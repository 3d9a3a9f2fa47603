/* The layer's reply parser, on any bytes. It is a libFuzzer target; with -DSEEDED, it brings a
 * small seeded mutator of its own: fuzz_replies ROUNDS FILE... */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/wire.h"

static void inside(Slice part, Slice whole) {
  if (part.size && (part.data < whole.data || part.data + part.size > whole.data + whole.size))
    abort();
}

static void walk_strings(Slice array, Slice whole) {
  uint32_t count;
  Slice item;
  if (take_array(&array, &count))
    while (count-- && take_string(&array, &item)) inside(item, whole);
}

static long parsed;

int LLVMFuzzerTestOneInput(const unsigned char *data, size_t size) {
  Slice whole = {data, size};
  KernelInfo info;
  Message m;
  if (!parse_message(whole, &m)) return 0;
  parsed++;
  Slice fields[] = {m.type, m.code, m.digest, m.binary, m.log, m.variables, m.paths, m.kernels,
                    m.launch_folder, m.driver_cache, m.driver_files, m.contents};
  for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) inside(fields[i], whole);
  walk_strings(m.paths, whole);
  walk_strings(m.contents, whole);
  walk_strings(map_value(m.variables, "opencl"), whole);
  if (kernel_info(m.kernels, "k", &info)) inside(info.attributes, whole);
  return 0;
}

#ifdef SEEDED
int main(int count, char **arguments) {
  static unsigned char seed[1 << 16];
  srand(1);
  for (int n = 2; n < count; n++) {
    FILE *file = fopen(arguments[n], "rb");
    size_t size = fread(seed, 1, sizeof seed, file);
    fclose(file);
    for (long round = atol(arguments[1]); round; round--) {
      size_t length = rand() % 4 ? size : (size_t)rand() % size + 1;
      unsigned char *copy = memcpy(malloc(length), seed, length); /* exact, for the sanitizer */
      for (int changes = rand() % 4; changes; changes--) copy[rand() % length] = rand();
      LLVMFuzzerTestOneInput(copy, length);
      free(copy);
    }
  }
  printf("%ld\n", parsed);
  return 0;
}
#endif
