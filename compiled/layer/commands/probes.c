#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../common/files.h"
#include "commands.h"

enum { CERTAIN = 1, HAS_TEXT = 2, HOLDS_NEEDLE = 4, MOST_BYTES_OF_LINES = 4 << 20 };

typedef struct {
  Stamp stamp;
  uint32_t mode; /* 0 if it is absent, and 1 if that cannot be told */
  uint32_t flags;
} Answer;

static void append(Buffer *to, const void *data, size_t size) {
  unsigned char *place = buffer_extend(to, size);
  if (place) memcpy(place, data, size);
}

static void append_names_in(Buffer *texts, const char *path) {
  struct dirent **names = NULL;
  for (int i = 0, count = scandir(path, &names, NULL, alphasort); i < count; free(names[i++]))
    append(texts, names[i]->d_name, strlen(names[i]->d_name)), append(texts, "/", 1);
  free(names);
}

static bool is_line_marker(const char *line) {
  return !strncmp(line, "#line ", 6) || (!strncmp(line, "# ", 2) && line[2] >= '0' && line[2] <= '9');
}

static const char *start_of_line(const char *text, const char *place) {
  const char *line_break = memrchr(text, '\n', (size_t)(place - text));
  return line_break ? line_break + 1 : text;
}

static void append_line(Buffer *lines, const char *line, const char *end) {
  for (const char *each = line; each < end && *each != '\n'; each++) append(lines, *each ? each : " ", 1);
}

/* Adds the first character after this line that is no blank, and no part of a line marker. */
static void append_next_character(Buffer *lines, const char *line, const char *end) {
  while ((line = memchr(line, '\n', (size_t)(end - line))) && ++line < end) {
    if (end - line > 6 && is_line_marker(line)) continue;
    while (line < end && (*line == ' ' || *line == '\t')) line++;
    if (line < end && *line && *line != '\n') return append(lines, line, 1);
  }
}

/* Programs and libraries are not searched. When in doubt, it says yes. With `lines`, it adds each
 * line that holds the needle after the line marker before it, and says yes only if it could not. */
static bool holds(const char *path, size_t size, const char *needle, Buffer *lines) {
  int file = open(path, O_RDONLY | O_CLOEXEC);
  const char *text = file < 0 ? MAP_FAILED : mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (file >= 0) close(file);
  if (text == MAP_FAILED) return true;
  const char *end = text + size, *found = strncmp(text, "\177ELF", 4) ? text : NULL;
  for (; found && (found = memmem(found, (size_t)(end - found), needle, strlen(needle))); found++) {
    const char *line = start_of_line(text, found), *marker = line;
    if (is_line_marker(line)) continue;
    if (!lines || lines->size > MOST_BYTES_OF_LINES) break;
    while (marker > text && !is_line_marker(marker)) marker = start_of_line(text, marker - 1);
    append_line(lines, marker, end), append(lines, "\n", 1);
    append_line(lines, line, end), append_next_character(lines, line, end), append(lines, "\n", 1);
  }
  munmap((void *)text, size);
  return found;
}

static Answer answer(char kind, const char *path, const char *needle, Buffer *texts) {
  struct stat status;
  bool exists = !lstat(path, &status), is_link = exists && S_ISLNK(status.st_mode);
  if (!exists || (is_link && stat(path, &status))) return (Answer){.mode = errno != ENOENT && errno != ENOTDIR};
  Answer found = {.stamp = stamp_of(&status), .mode = status.st_mode};
  /* A folder's times change with every output, and no compiler goes by them. */
  if (!S_ISREG(status.st_mode)) found.stamp = stamp_of(&(struct stat){.st_dev = status.st_dev, .st_ino = status.st_ino});
  else if (stamp_is_certain(path, &status)) found.flags |= CERTAIN;
  if ((kind == 's' || kind == 'g') && S_ISREG(status.st_mode) && status.st_size &&
      holds(path, (size_t)status.st_size, needle, kind == 'g' ? texts : NULL))
    found.flags |= HOLDS_NEEDLE;
  if (kind == 'l' || kind == 'p' || kind == 'g' || (kind == 'e' && is_link)) {
    char real[PATH_MAX];
    if (kind == 'l') append_names_in(texts, path);
    else if (kind != 'g' && realpath(path, real)) append(texts, real, strlen(real));
    append(texts, "", 1);
    found.flags |= HAS_TEXT;
  }
  return found;
}

void put_probes(Buffer *out, Slice probes) {
  Buffer answers = {0}, texts = {0};
  const char *needle = "", *each = (const char *)probes.data, *end = each + probes.size;
  for (; each < end && !end[-1]; each += strlen(each) + 1) {
    if (*each == 'n') needle = each + 1;
    Answer found = *each && *each != 'n' ? answer(*each, each + 1, needle, &texts) : (Answer){0};
    append(&answers, &found, sizeof found);
  }
  if (texts.size) append(&answers, texts.data, texts.size);
  out->failed |= answers.failed || texts.failed;
  put_piece_of(out, (Slice){answers.data, answers.size}, (Piece){true, 0, answers.size});
  free(answers.data), free(texts.data);
}
