/* A program of NVRTC or HIP RTC.
 *
 * The library creates the program, and the application has the library's own handle. If the daemon
 * serves its compile, the library never compiles it, and the layer answers for the results. */
#ifndef COMPILED_RTC_PROGRAM_H
#define COMPILED_RTC_PROGRAM_H

#include "../common/link.h"
#include "../common/table.h"
#include "libraries.h"

typedef enum { NEW, SERVED, LEFT_TO_LIBRARY } State;

typedef struct Text {
  struct Text *next;
  char characters[];
} Text;

typedef struct {
  Node node;
  const Library *library;
  Family family;
  State state;
  bool has_callback, is_empty;
  bool has_failed;      /* The served compile lacked a header. */
  bool was_handed_over; /* The library has repeated the served compile. */
  Buffer fields; /* "source", "name" and "embedded" of its request */
  uint32_t expression_count;
  Buffer expressions;
  int option_count; /* of the compile that was served */
  const char **options;
  Text *texts; /* the options and lowered names, which live as long as the program */
  Reply reply;
} RtcProgram;

/* Returns a copy with a NUL at its end, or null. */
const char *keep_text(RtcProgram *program, Slice text);
/* Returns whether the daemon has served the compile. */
bool serve_compile(RtcProgram *program, int count, const char *const *options);
/* These return false if only the library knows the answer. */
bool served_output(const RtcProgram *program, const char *kind, Slice *output);
bool served_name(RtcProgram *program, const char *expression, const char **lowered);

static inline const char *compiler_of(Family family) { return family == CUDA ? "nvrtc" : "hiprtc"; }

#endif
