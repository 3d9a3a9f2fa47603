/* The programs that the daemon served, and their kernels.
 *
 * The application keeps its own handle, which the driver never builds. A hidden program, made from
 * the daemon's binaries, stands behind it. Each kernel holds a reference to the application's
 * handle, as it would without the layer, so a record lives exactly as long as that handle. */
#ifndef COMPILED_SERVED_H
#define COMPILED_SERVED_H

#include "../common/link.h"
#include "api.h"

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

#endif
