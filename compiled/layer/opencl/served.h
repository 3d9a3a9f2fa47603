/* The programs that the daemon served, and their kernels.
 *
 * The application keeps its own handle, which the driver never builds. A hidden program, made from
 * the daemon's binaries, stands behind it. Each kernel holds a reference to the application's
 * handle, as it would without the layer, so a record lives exactly as long as that handle. */
#ifndef COMPILED_SERVED_H
#define COMPILED_SERVED_H

#include "../common/link.h"
#include "../common/table.h"
#include "api.h"

/* The call that the daemon stood in for. */
typedef enum { BUILD, COMPILE, LINK } Step;

typedef struct {
  Node node;
  Step step;
  cl_uint binary_type; /* Only an executable's hidden program is built. */
  cl_uint header_count;
  char **header_names, **header_texts; /* of a compile's embedded headers */
  cl_program hidden;
  cl_program twin; /* an object or a library that the driver made, to answer rare questions */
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
