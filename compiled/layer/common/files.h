/* Reads the files that the daemon names, as compiled/protocol/files.py does. */
#ifndef COMPILED_FILES_H
#define COMPILED_FILES_H

#include "wire.h"

/* Writes a File, nil if there is none, or true if it still has the stamp `known`.
 * Without `known`, a folder counts as absent. */
void put_file(Buffer *out, Slice name, const Slice *known);

#endif
