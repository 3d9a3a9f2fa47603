/* Describes the libraries that this process has loaded, as compiled/base/libraries.py does. */
#ifndef COMPILED_LOADED_H
#define COMPILED_LOADED_H

#include "wire.h"

enum { MAX_LOADED = 4 };

/* Writes an array with a LoadedFile for each file that holds one of the addresses, which may be
 * null. The answer is remembered by the first address, so it keeps describing a file that is
 * replaced later. */
void put_loaded_files(Buffer *out, const void *const addresses[static MAX_LOADED]);

#endif
