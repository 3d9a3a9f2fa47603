#define _GNU_SOURCE
#include "program.h"

#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "../common/loaded.h"
#include "../common/tally.h"

const char *keep_text(RtcProgram *program, Slice text) {
  Text *kept = calloc(1, sizeof *kept + text.size + 1);
  if (!kept) return NULL;
  if (text.size) memcpy(kept->characters, text.data, text.size);
  kept->next = __atomic_load_n(&program->texts, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(&program->texts, &kept->next, kept, false, __ATOMIC_RELEASE,
                                      __ATOMIC_RELAXED))
    continue;
  return kept->characters;
}

static bool keep_options(RtcProgram *program, int count, const char *const *options) {
  if (count < 0 || (count && !options)) return false;
  if (!(program->options = calloc((size_t)count + 1, sizeof(char *)))) return false;
  for (int i = 0; i < count; i++)
    if (!options[i] || !(program->options[i] = keep_text(program, slice_of(options[i]))))
      return false;
  program->option_count = count;
  return true;
}

/* NVRTC takes its built-in functions from a file that is loaded already, wherever that lies. */
static int add_builtins(struct dl_phdr_info *library, size_t size, void *data) {
  (void)size;
  const void **files = data;
  int count = 0;
  while (count < MAX_LOADED && files[count]) count++;
  if (count < MAX_LOADED && strstr(library->dlpi_name, "libnvrtc-builtins")) files[count] = library->dlpi_phdr;
  return 0;
}

static void put_request(Link *link, const RtcProgram *program) {
  const char *backend = program->family == CUDA ? "cuda" : "hip";
  Call create = program->family == CUDA ? CALL_nvrtcCreateProgram : CALL_hiprtcCreateProgram;
  Buffer *out = &link->out;
  frame_begin(out, 1, "build", 8);
  put_encoded(out, &program->fields);
  put_text(out, "backend");
  put_text(out, backend);
  put_text(out, "verbatim");
  const void *files[MAX_LOADED] = {(void *)program->library->functions[create]};
  if (program->family == CUDA) dl_iterate_phdr(add_builtins, files);
  put_loaded_files(out, files);
  put_text(out, "names");
  put_array(out, program->expression_count);
  put_encoded(out, &program->expressions);
  put_text(out, "options");
  put_array(out, (uint32_t)program->option_count);
  for (int i = 0; i < program->option_count; i++)
    put_bytes(out, program->options[i], strlen(program->options[i]));
  link_put_environment(link, backend);
  frame_end(out);
}

bool serve_compile(RtcProgram *program, int count, const char *const *options) {
  const char *compiler = compiler_of(program->family);
  if (program->has_callback) return report(compiler, "flow-callback", (Slice){0}), false;
  if (!keep_options(program, count, options)) return false;
  Link link;
  /* CuPy compiles an empty program even when its cache is warm, which is not worth a daemon. */
  bool well = link_open(&link, !program->is_empty) && link_understands(&link, "verbatim");
  if (well) put_request(&link, program);
  well = well && link_exchange(&link, &program->reply, 1);
  link_close(&link);

  const Message *reply = &program->reply.message;
  if (well || !program->is_empty) tally_reply(compiler, reply);
  if (slice_is(reply->code, "crash")) report(compiler, "crash", (Slice){0});
  if (slice_is(reply->code, "limit")) report(compiler, "limit", (Slice){0});
  Slice failed_outputs = map_value(reply->fields, "failed_outputs");
  if ((program->has_failed = failed_outputs.size)) program->reply.message.outputs = failed_outputs;
  return well && slice_is(reply->type, "built") && reply->outputs.size;
}

bool served_output(const RtcProgram *program, const char *kind, Slice *output) {
  const Message *reply = &program->reply.message;
  if (!strcmp(kind, "ProgramLog")) return *output = reply->log, true;
  Slice sizes = reply->outputs, rest = reply->binary, name;
  uint32_t count;
  uint64_t size;
  if (take_map(&sizes, &count))
    while (count-- && take_string(&sizes, &name) && take_number(&sizes, &size) && size <= rest.size) {
      if (slice_is(name, kind)) return *output = (Slice){rest.data, size}, true;
      if (size) rest = (Slice){rest.data + size, rest.size - size};
    }
  return false;
}

bool served_name(RtcProgram *program, const char *expression, const char **lowered) {
  Slice value = map_value(program->reply.message.lowered, expression), name;
  if (!take_string(&value, &name) || !name.size) return false;
  Text *known = __atomic_load_n(&program->texts, __ATOMIC_ACQUIRE);
  while (known && !slice_is(name, known->characters)) known = known->next;
  const char *text = known ? known->characters : keep_text(program, name);
  if (text) *lowered = text;
  return text;
}
