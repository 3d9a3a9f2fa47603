/* Finds the layer's record of a program or a kernel by the application's handle. */
#ifndef COMPILED_TABLE_H
#define COMPILED_TABLE_H

typedef enum { OPENCL_KERNEL, OPENCL_PROGRAM, RTC_PROGRAM } NodeKind;

/* Each record begins with one. */
typedef struct Node {
  const void *handle;
  struct Node *next;
  NodeKind kind;
} Node;

/* Finding locks the table briefly; adding and removing need it locked. */
void table_lock(void);
void table_unlock(void);
void *table_find(const void *handle);
void table_add(Node *node);
void table_remove(Node *node);
/* Calls `visit` for each record of this kind, unless the table is locked. */
void table_visit(NodeKind kind, void (*visit)(Node *));

#endif
