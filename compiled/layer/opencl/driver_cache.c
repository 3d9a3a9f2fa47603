#define _GNU_SOURCE
#include "driver_cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "queries.h"
#include "served.h"

enum { MAX_FILES = 256, MAX_UNANSWERED = 64, SMALL_GRID = 65535, NAME_SIZE = 512 };
#define TEXT(slice) (int)(slice).size, (const char *)(slice).data

/* The full path of `name` in the cache. False if there is no cache, or the name leaves it. */
static bool locate(const Message *built, Slice name, char path[PATH_MAX]) {
  Slice rules = built->driver_cache, rule;
  uint32_t count;
  if (!name.size || name.size >= NAME_SIZE || memmem(name.data, name.size, "..", 2) ||
      !take_array(&rules, &count))
    return false;
  while (count-- && take_string(&rules, &rule) && rule.size < NAME_SIZE) {
    char variable[NAME_SIZE], *ending;
    snprintf(variable, sizeof variable, "%.*s", TEXT(rule));
    if (!(ending = strchr(variable, '='))) return false;
    *ending++ = 0;
    const char *value = secure_getenv(variable);
    if (value && *value)
      return snprintf(path, PATH_MAX, "%s%s/%.*s", value, ending, TEXT(name)) < PATH_MAX - 8;
  }
  return false;
}

static bool lacks(const Message *built, Slice name) {
  char path[PATH_MAX];
  return locate(built, name, path) && access(path, F_OK);
}

/* Whole or not at all. */
static bool store(const Message *built, Slice name, Slice content) {
  char path[PATH_MAX], partial[PATH_MAX + 8];
  if (!content.size || !locate(built, name, path)) return false;
  for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = 0;
    mkdir(path, 0700);
  }
  snprintf(partial, sizeof partial, "%s.XXXXXX", path);
  int file = mkostemp(partial, O_CLOEXEC);
  if (file < 0) return false;
  bool well = write(file, content.data, content.size) == (ssize_t)content.size;
  well = !close(file) && well && !rename(partial, path);
  if (!well) unlink(partial);
  return well;
}

/* True if every file was stored. Without `wait` the daemon only takes note, and sends none. */
static bool fetch(Link *link, const Message *built, const Slice *names, uint32_t count, bool wait) {
  char text[NAME_SIZE];
  frame_begin(&link->out, 1, "getdriverfiles", 2 + wait);
  put_text(&link->out, "digest");
  snprintf(text, sizeof text, "%.*s", TEXT(built->digest));
  put_text(&link->out, text);
  put_text(&link->out, "paths");
  put_array(&link->out, count);
  for (uint32_t i = 0; i < count; i++) {
    snprintf(text, sizeof text, "%.*s", TEXT(names[i]));
    put_text(&link->out, text);
  }
  if (wait) put_text(&link->out, "wait"), put_true(&link->out);
  frame_end(&link->out);

  Reply reply = {0};
  Slice content;
  uint32_t given, stored = 0;
  if (link_exchange(link, &reply, 1) && take_array(&reply.message.contents, &given))
    for (uint32_t i = 0; i < count && i < given && take_string(&reply.message.contents, &content); i++)
      stored += store(built, names[i], content);
  free(reply.frame);
  return stored == count;
}

static bool fetch_alone(const Message *built, const Slice *names, uint32_t count, bool wait) {
  Link link;
  bool well = link_open(&link, false) && fetch(&link, built, names, count, wait);
  link_close(&link);
  return well;
}

void fill_driver_cache(Link *link, const Message *built) {
  Slice offered = built->driver_files, names[MAX_FILES];
  uint32_t left, count = 0;
  if (take_array(&offered, &left))
    while (left-- && count < MAX_FILES && take_string(&offered, &names[count]))
      count += lacks(built, names[count]);
  if (count) fetch(link, built, names, count, true);
}

bool finds_launch_folder(const Message *built) {
  char path[PATH_MAX];
  return locate(built, built->launch_folder, path) && !access(path, W_OK);
}

/* PoCL compiles a kernel for each local size, and for whether the offset is zero and the grid is
 * small. 0 stands for sizes that are left to the driver. */
static uint64_t shape_of(cl_uint dimensions, const size_t *offset, const size_t *global,
                         const size_t *local) {
  uint64_t shape = 0, at_origin = 1, small = 1;
  for (cl_uint i = 0; i < 3; i++) {
    size_t size = i < dimensions ? local[i] : 1;
    if (!size || size > UINT16_MAX || (i < dimensions && global[i] % size)) return 0;
    shape |= (uint64_t)size << 16 * i;
    at_origin &= i >= dimensions || !offset || !offset[i];
    small &= i >= dimensions || global[i] < SMALL_GRID;
  }
  return shape | at_origin << 48 | small << 49;
}

static void prepare_launch(const Driver *next, Program *served, cl_command_queue queue,
                           cl_kernel kernel, uint64_t shape) {
  cl_device_id device;
  char function[200] = "", name[2 * NAME_SIZE];
  if (__atomic_load_n(&served->unanswered, __ATOMIC_RELAXED) >= MAX_UNANSWERED ||
      next->GetCommandQueueInfo(queue, OCL_QUEUE_DEVICE, sizeof device, &device, NULL) ||
      next->GetKernelInfo(kernel, OCL_KERNEL_FUNCTION_NAME, sizeof function - 1, function, NULL))
    return;
  cl_uint place = device_place(served->devices, served->device_count, device);
  if (place == served->device_count) return;
  const Message *built = &served->replies[place].message;
  if (!built->launch_folder.size) return;
  snprintf(name, sizeof name, "%.*s/%s/%u-%u-%u%s%s/%s.so", TEXT(built->launch_folder), function,
           (uint16_t)shape, (uint16_t)(shape >> 16), (uint16_t)(shape >> 32),
           shape >> 48 & 1 ? "-goffs0" : "", shape >> 49 & 1 ? "-smallgrid" : "", function);
  Slice path = slice_of(name);
  int saved_errno = errno;
  if (lacks(built, path) && !fetch_alone(built, &path, 1, true))
    __atomic_add_fetch(&served->unanswered, 1, __ATOMIC_RELAXED);
  errno = saved_errno;
}

void before_launch(const Driver *next, Kernel *record, cl_command_queue queue, cl_uint dimensions,
                   const size_t *offset, const size_t *global, const size_t *local) {
  if (!record->program->has_launch_code || !queue || !global || dimensions - 1 >= 3) return;
  uint64_t shape = local ? shape_of(dimensions, offset, global, local) : 0;
  if (!shape) __atomic_store_n(&record->program->unseen_launches, true, __ATOMIC_RELAXED);
  else if (__atomic_exchange_n(&record->shape, shape, __ATOMIC_RELAXED) != shape)
    prepare_launch(next, record->program, queue, (cl_kernel)record->node.handle, shape);
}

/* Adds what lies `depth` levels below `name`, and is a shared object, to `names`. */
static void list(const Message *built, Slice name, int depth, Slice *names, uint32_t *count) {
  char path[PATH_MAX], *child;
  DIR *folder = locate(built, name, path) ? opendir(path) : NULL;
  if (!folder) return;
  for (struct dirent *item; *count < MAX_FILES && (item = readdir(folder));) {
    const char *ending = strrchr(item->d_name, '.');
    bool wanted = depth > 1 ? !ending : ending && !strcmp(ending, ".so");
    if (!wanted || asprintf(&child, "%.*s/%s", TEXT(name), item->d_name) < 0) continue;
    if (depth > 1) list(built, slice_of(child), depth - 1, names, count), free(child);
    else names[(*count)++] = slice_of(child);
  }
  closedir(folder);
}

void report_launches(Program *served) {
  if (!__atomic_exchange_n(&served->unseen_launches, false, __ATOMIC_RELAXED)) return;
  for (cl_uint i = 0; i < served->device_count; i++) {
    const Message *built = &served->replies[i].message;
    Slice names[MAX_FILES];
    uint32_t count = 0;
    list(built, built->launch_folder, 3, names, &count);
    if (count) fetch_alone(built, names, count, false);
    while (count--) free((void *)names[count].data);
  }
}

/* Many applications never release their programs. */
static void report_node(Node *node) { report_launches((Program *)node); }

__attribute__((destructor)) static void report_at_exit(void) {
  table_visit(OPENCL_PROGRAM, report_node);
}
