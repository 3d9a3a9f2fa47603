/* Makes every call on programs of NVRTC, or with -DHIP of HIP RTC, and prints what each gave. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef HIP
#define RTC(name) hiprtc##name
#define ARCH "--offload-arch=gfx90a"
#define OUTPUTS(X) X(Code)
#else
#define RTC(name) nvrtc##name
#define ARCH "-arch=sm_90"
#define OUTPUTS(X) X(PTX) X(CUBIN) X(LTOIR) X(OptiXIR)
int nvrtcSetFlowCallback(void *, int (*)(void *, void *), void *);
int nvrtcGetPCHCreateStatus(void *), nvrtcGetPCHHeapSizeRequired(void *, size_t *);
#endif

int RTC(CreateProgram)(void **, const char *, const char *, int, const char **, const char **);
int RTC(DestroyProgram)(void **), RTC(CompileProgram)(void *, int, const char **);
int RTC(AddNameExpression)(void *, const char *);
int RTC(GetLoweredName)(void *, const char *, const char **);
#define X(kind) int RTC(Get##kind##Size)(void *, size_t *), RTC(Get##kind)(void *, char *);
OUTPUTS(X) X(ProgramLog)
#undef X

#define SHOW(call) printf("%s: %d\n", #call, call)
#define COMPILE(program, ...) \
  RTC(CompileProgram)(program, sizeof(const char *[]){__VA_ARGS__} / sizeof(char *), (const char *[]){__VA_ARGS__})

static const char *TEMPLATE =
    "#include \"memory.h\"\n#include <disk.h>\n#warning look\n"
    "template <class T> __global__ void fill(T *out) { *out = IN_MEMORY + ON_DISK + N; }\n";
static const char *PLAIN = "extern \"C\" __global__ void k(int *out) { *out = 7; }\n";

/* The buffer has one byte more than the size, which shows what was written beyond. */
static void show_output(const char *kind, void *program, int (*measure)(void *, size_t *),
                        int (*get)(void *, char *)) {
  size_t size = 0;
  int sized = measure(program, &size);
  char *data = memset(calloc(size + 2, 1), '?', size + 1);
  int got = get(program, data);
  unsigned long long hash = 0;
  for (size_t i = 0; i <= size; i++) hash = (hash ^ (unsigned char)data[i]) * 1099511628211u;
  if (strcmp(kind, "ProgramLog")) printf("  %s: %d %d %zu %llx\n", kind, sized, got, size, hash);
  else printf("  log: %d %d %zu [%s] %d\n", sized, got, size - strlen(data), data, data[size]);
  free(data);
}

static void show_name(void *program, const char *expression) {
  const char *name = "";
  int status = RTC(GetLoweredName)(program, expression, &name);
  printf("  %s: %d %s\n", expression, status, name);
}

static void show(void *program) {
#define X(kind) show_output(#kind, program, RTC(Get##kind##Size), RTC(Get##kind));
  OUTPUTS(X) X(ProgramLog)
#ifndef HIP
  size_t size = 0;
  int status = nvrtcGetPCHHeapSizeRequired(program, &size);
  printf("  pch: %d %d %zu\n", nvrtcGetPCHCreateStatus(program), status, size);
#endif
}

static void *create(const char *source, const char *name) {
  void *program = NULL;
  char text[] = "#define IN_MEMORY 20";
  const char *texts[] = {text}, *names[] = {"memory.h"};
  if (RTC(CreateProgram)(&program, source, name, 1, texts, names)) abort();
  text[19] = '9'; /* The library has its own copy. */
  return program;
}

static void *with_names(void) {
  void *program = create(TEMPLATE, "fill.cu");
  RTC(AddNameExpression)(program, "fill<int>");
  RTC(AddNameExpression)(program, "fill<unsigned char>");
  return program;
}

static void finish(void *program) {
  show(program);
  SHOW(RTC(DestroyProgram)(&program));
  printf("  the handle is %s\n", program ? "kept" : "cleared");
}

static void usual(void) {
  void *program = with_names();
  SHOW(COMPILE(program, ARCH, "-Iinc", "-DN=1"));
  show_name(program, "fill<int>"), show_name(program, "fill<unsigned char>");
  finish(program);
  SHOW(COMPILE(program = create(PLAIN, NULL), ARCH));
  finish(program);
#ifndef HIP
  SHOW(RTC(CompileProgram)(program = create(PLAIN, "default.cu"), 0, NULL));
  finish(program);
  const char *forms[] = {"-arch=compute_80", "-dlto", "-optix-ir", "-lineinfo", "-G", "-rdc=true"};
  for (size_t i = 0; i < sizeof forms / sizeof *forms; i++) {
    SHOW(COMPILE(program = with_names(), forms[i], "--include-path", "inc", "-D", "N=2"));
    show_name(program, "fill<int>");
    finish(program);
  }
#endif
}

static void failures(void) {
  void *program = with_names();
  SHOW(COMPILE(program, ARCH, "-Iinc", "-DN=}"));
  finish(program);
  SHOW(COMPILE(program = create(PLAIN, "k.cu"), ARCH, "--no-such-option"));
  finish(program);
#ifndef HIP
  SHOW(COMPILE(program = create(PLAIN, "k.cu"), "-arch=SM_90"));
  finish(program);
  SHOW(COMPILE(program = create(PLAIN, "k.cu"), "-arch=native"));
  finish(program);
  SHOW(RTC(CompileProgram)(program = create(PLAIN, "k.cu"), -1, NULL));
  show_name(program, "early");
  finish(program);
  SHOW(RTC(CompileProgram)(NULL, 0, NULL));
  SHOW(RTC(CreateProgram)(&program, NULL, "k.cu", 0, NULL, NULL));
  SHOW(RTC(DestroyProgram)(NULL));
#endif
}

static int cancel(void *asked, void *unused) { return (void)unused, ++*(int *)asked > 0; }

static void rare(void) {
  void *program = with_names();
  SHOW(COMPILE(program, ARCH, "-Iinc", "-DN=1"));
  const char *early = "";
  RTC(GetLoweredName)(program, "fill<int>", &early);
  show_name(program, "fill<float>");
  printf("%s\n", early);
  finish(program);
  SHOW(COMPILE(program = with_names(), ARCH, "-Iinc", "-DN=1"));
  SHOW(RTC(AddNameExpression)(program, "fill<float>"));
  finish(program);
  SHOW(COMPILE(program = create(PLAIN, NULL), ARCH));
#ifndef HIP
  SHOW(nvrtcGetPTXSize(program, NULL));
  SHOW(nvrtcGetCUBIN(program, NULL));
  SHOW(COMPILE(program, "-arch=compute_80"));
  finish(program);
  int asked = 0;
  SHOW(nvrtcSetFlowCallback(program = create(PLAIN, NULL), cancel, &asked));
  SHOW(COMPILE(program, ARCH));
  printf("asked: %d\n", asked > 0);
#else
  (void)cancel;
  SHOW(COMPILE(program, ARCH, "-O1"));
#endif
  finish(program);
}

static void *compile_plain(void *status) {
  void *program = create(PLAIN, "k.cu");
  *(int *)status = COMPILE(program, ARCH, "-DAT_ONCE");
  return program;
}

/* Four threads compile one source, and then a forked child does. */
static void in_threads(int at_once) {
  pthread_t threads[4];
  int statuses[4], status;
  void *programs[4];
  for (int i = 0; i < 4; i++) {
    pthread_create(&threads[i], NULL, compile_plain, &statuses[i]);
    if (!at_once) pthread_join(threads[i], &programs[i]);
  }
  for (int i = 0; at_once && i < 4; i++) pthread_join(threads[i], &programs[i]);
  fflush(stdout);
  if (!fork()) show(programs[0]), finish(compile_plain(&status)), fflush(stdout), _exit(status);
  wait(&status);
  for (int i = 0; i < 4; i++) printf("%d %d\n", status, statuses[i]), finish(programs[i]);
}

int main(int count, char **parts) {
  for (int i = 1; i < count; i++) {
    if (!strcmp(parts[i], "usual")) usual();
    if (!strcmp(parts[i], "failures")) failures();
    if (!strcmp(parts[i], "rare")) rare();
    if (!strcmp(parts[i], "at-once")) in_threads(1);
    if (!strcmp(parts[i], "in-turn")) in_threads(0);
  }
  return 0;
}
