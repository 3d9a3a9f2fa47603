/* Finds the record of a served program or kernel by the application's handle. */
#ifndef COMPILED_OPENCL_TABLE_H
#define COMPILED_OPENCL_TABLE_H

#include "served.h"

/* One table holds both, by handle. Finding locks it briefly; adding and removing need it locked. */
void table_lock(void);
void table_unlock(void);
void *table_find(const void *handle);
void table_add(Node *node);
void table_remove(Node *node);
/* Calls `visit` for each program, unless the table is locked. */
void table_visit(void (*visit)(Program *));

#endif
