/* The programs that the daemon served, and their kernels.
 *
 * The application keeps its own handle, which the driver never builds. A hidden program, made from
 * the daemon's binaries, stands behind it. Each kernel holds a reference to the application's
 * handle, as it would without the layer, so a record lives exactly as long as that handle. */
#ifndef COMPILED_SERVED_H
#define COMPILED_SERVED_H

#include "link.h"
#include "opencl.h"

typedef struct Node {
  const void *handle;
  struct Node *next;
  bool is_program;
} Node;

typedef struct {
  Node node;
  cl_program hidden;
  char *options; /* may be null */
  cl_uint kernels, device_count;
  cl_device_id *devices;
  Reply *replies; /* one for each device */
  bool has_launch_code; /* its driver compiles for each launch shape, into a cache that was found */
  bool unseen_launches; /* the driver chose the shape of one */
  cl_uint unanswered;   /* requests for launch code */
} Program;

typedef struct {
  Node node;
  Program *program;
  cl_uint references; /* the application's */
  uint64_t shape;     /* of its latest launch */
} Kernel;

/* One table holds both, by handle. Finding locks it briefly; adding and removing need it locked. */
void table_lock(void);
void table_unlock(void);
void *table_find(const void *handle);
void table_add(Node *node);
void table_remove(Node *node);
/* Calls `visit` for each program, unless the table is locked. */
void table_visit(void (*visit)(Program *));

/* Before a binary is loaded: put the files that go with it into the driver's cache. */
void fill_driver_cache(Link *link, const Message *built);
/* After it is loaded. */
bool finds_launch_folder(const Message *built);
/* Tell the daemon of the shapes that the driver chose and compiled for. */
void report_launches(Program *served);

/* Null if the driver must build. */
Program *serve(const Driver *next, cl_program program, cl_uint count, const cl_device_id *devices,
               const char *options);
void program_free(const Driver *next, Program *served);
/* A program's property of any size, with a NUL after it, to be freed. Null on an error. */
void *program_info(const Driver *next, cl_program program, cl_uint name, size_t *size);
/* Its place in the list, or `count`. */
cl_uint device_place(const cl_device_id *devices, cl_uint count, cl_device_id device);
/* `answer` for text that lacks its NUL. */
cl_int answer_text(Slice text, size_t size, void *value, size_t *size_out);

#endif
