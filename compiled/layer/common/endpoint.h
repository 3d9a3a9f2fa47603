/* Finds the daemon as compiled/base/settings.py does, starts it if need be, and checks its owner. */
#ifndef COMPILED_ENDPOINT_H
#define COMPILED_ENDPOINT_H

#include <stdbool.h>
#include <stdint.h>

/* The daemon sends heartbeats while it works, so one that is silent for this long is stuck. */
enum { SILENCE_MS = 3000 };

int64_t now_ms(void);
/* An environment variable as on or off. */
bool switched(const char *name, bool otherwise);
/* A socket, or -1. `slow` is set if finding that out took time. */
int endpoint_connect(bool may_start, bool *slow);

#endif
