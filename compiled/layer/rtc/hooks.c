#include "hooks.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

enum { COMPILATION_ERROR = 6 }; /* in both families */

static RtcProgram *record_of(Call call, Word first) {
  Action action = calls[call].action;
  if (!first || action == CREATE) return NULL;
  Node *node = table_find(action == DESTROY ? *(void **)first : (void *)first);
  return node && node->kind == RTC_PROGRAM ? (RtcProgram *)node : NULL;
}

const Library *library_of_program(Call call, Word first) {
  const RtcProgram *program = record_of(call, first);
  return program && program->library->functions[call] ? program->library : NULL;
}

static void forget(RtcProgram *program) {
  table_lock();
  table_remove(&program->node);
  table_unlock();
  for (Text *text = program->texts, *next; text; text = next) next = text->next, free(text);
  free(program->fields.data);
  free(program->expressions.data);
  free(program->options);
  free(program->reply.frame);
  free(program);
}

static void put_string(Buffer *out, const char *text) {
  if (text) put_bytes(out, text, strlen(text));
  else out->failed = true;
}

/* The library has accepted these arguments. */
static void record(const Library *library, Family family, const void *handle, const char *source,
                   const char *name, int count, const char **headers, const char **names) {
  Node *stale = table_find(handle); /* of a program that was destroyed behind the layer's back */
  if (stale && stale->kind == RTC_PROGRAM) forget((RtcProgram *)stale);
  RtcProgram *program = calloc(1, sizeof *program);
  if (!program) return;
  *program = (RtcProgram){.node = {.handle = handle, .kind = RTC_PROGRAM},
                          .library = library,
                          .family = family,
                          .is_empty = source && !*source};
  Buffer *out = &program->fields;
  put_text(out, "source");
  put_string(out, source);
  put_text(out, "name");
  put_string(out, name ? name : "");
  put_text(out, "embedded");
  put_array(out, (uint32_t)count);
  out->failed |= count < 0 || (count && !(headers && names));
  for (int i = 0; !out->failed && i < count; i++)
    put_array(out, 2), put_string(out, names[i]), put_string(out, headers[i]);
  table_lock();
  table_add(&program->node);
  table_unlock();
}

/* Has the library catch up on the compile that was served, for a call that only it can answer.
 * The served outputs stay, since the headers may have changed or gone meanwhile. */
static void hand_over(RtcProgram *program) {
  if (program->was_handed_over) return;
  Call compile = program->family == CUDA ? CALL_nvrtcCompileProgram : CALL_hiprtcCompileProgram;
  report(compiler_of(program->family), "rare-call", (Slice){0});
  program->library->functions[compile]((Word)program->node.handle, (Word)program->option_count,
                                       (Word)program->options, 0, 0, 0);
  program->was_handed_over = true;
}

/* For a program that was served. Returns whether the call has succeeded. */
static bool answer(RtcProgram *program, Call call, Word second, Word third) {
  Action action = calls[call].action;
  Slice output;
  if (action == GET_NAME)
    return second && third && served_name(program, (const char *)second, (const char **)third);
  if ((action != GET && action != GET_SIZE) || !served_output(program, calls[call].output, &output))
    return false;
  /* The library refuses a null pointer, whether or not it has compiled. */
  if (!second) return false;
  if (action == GET_SIZE) *(size_t *)second = output.size;
  else if (output.size) memcpy((void *)second, output.data, output.size);
  return true;
}

int rtc_call(const Library *library, Call call, WORDS) {
  Action action = calls[call].action;
  RtcProgram *program = record_of(call, a);
  if (program && action == DESTROY) {
    forget(program); /* It goes first, since another thread may get the same handle at once. */
  } else if (program && program->state == SERVED) {
    if (answer(program, call, b, c)) return 0;
    /* The library refuses a null pointer, and a name after a failure, without compiling. */
    bool is_refused = action == GET_NAME ? program->has_failed : (action == GET || action == GET_SIZE) && !b;
    if (!is_refused) hand_over(program);
    if (action == COMPILE_PROGRAM) program->state = LEFT_TO_LIBRARY;
  } else if (program && program->state == NEW && action == COMPILE_PROGRAM) {
    bool served = !is_left_alone(compiler_of(calls[call].family)) && serve_compile(program, (int)b, (const char *const *)c);
    program->state = served ? SERVED : LEFT_TO_LIBRARY;
    if (served) return program->has_failed ? COMPILATION_ERROR : 0;
  }

  int status = library->functions[call](a, b, c, d, e, f), saved_errno = errno;
  if (!status && action == CREATE && !is_left_alone(compiler_of(calls[call].family))) {
    record(library, calls[call].family, *(void **)a, (const char *)b, (const char *)c, (int)d,
           (const char **)e, (const char **)f);
  } else if (!status && program && action == ADD_NAME) {
    put_string(&program->expressions, (const char *)b);
    program->expression_count++;
  } else if (!status && program && action == SET_CALLBACK) {
    program->has_callback = true;
  }
  errno = saved_errno;
  return status;
}
