/* With -DWRAPPER, a tool that wraps getpid and nvrtcCompileProgram by RTLD_NEXT. With -DPLUG_IN,
 * a library that looks symbols up in its own scope. Otherwise, a program that loads plug-ins. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

int nvrtcCreateProgram(void **, const char *, const char *, int, void *, void *);
int nvrtcCompileProgram(void *, int, const char **), nvrtcGetPTX(void *, char *);

#if defined(WRAPPER)
pid_t getppid(void) {
  puts("wrapped getppid");
  return ((pid_t(*)(void))dlsym(RTLD_NEXT, "getppid"))();
}

int nvrtcCompileProgram(void *program, int count, const char **options) {
  int (*next)(void *, int, const char **) = dlsym(RTLD_NEXT, "nvrtcCompileProgram");
  puts("wrapped compile");
  return next ? next(program, count, options) : 99;
}
#else
static void look(const char *who) {
  const char *names[] = {"nvrtcCreateProgram", "hiprtcCreateProgram", "nvrtcVersion", "own", "puts"};
  void *handles[] = {RTLD_DEFAULT, RTLD_NEXT, dlopen(NULL, RTLD_LAZY)};
  for (int name = 0; name < 5; name++)
    for (int handle = 0; handle < 3; handle++) {
      void *found = dlsym(handles[handle], names[name]);
      printf("%s %s %d: %d %d\n", who, names[name], handle, !!found, !!dlerror());
    }
}

#if defined(PLUG_IN)
void own(void) {
  void *program;
  static char ptx[4096];
  look("plug-in");
  nvrtcCreateProgram(&program, "__global__ void k() {}", "k.cu", 0, NULL, NULL);
  printf("compile: %d\n", nvrtcCompileProgram(program, 0, NULL));
  nvrtcGetPTX(program, ptx);
  puts(ptx);
}
#else
int main(int count, char **paths) {
  look("program");
  for (int i = 1; i < count; i++) {
    int scope = *paths[i] == '+' ? RTLD_GLOBAL : RTLD_LOCAL;
    ((void (*)(void))dlsym(dlopen(paths[i] + 1, RTLD_NOW | scope), "own"))();
    look("program");
  }
  return getppid() <= 0;
}
#endif
#endif
