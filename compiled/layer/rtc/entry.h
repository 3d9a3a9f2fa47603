#ifndef COMPILED_RTC_ENTRY_H
#define COMPILED_RTC_ENTRY_H

#include "../common/linker.h"

/* Returns the function that is to look up a symbol of NVRTC or HIP RTC for this caller. */
Dlsym rtc_dlsym(void *handle, const char *name, const void *caller);

#endif
