/* What the layer does for each call of NVRTC and HIP RTC. */
#ifndef COMPILED_RTC_HOOKS_H
#define COMPILED_RTC_HOOKS_H

#include "libraries.h"

/* Returns the library of the program that these arguments name, or null if it has no record. */
const Library *library_of_program(Call call, Word first);
int rtc_call(const Library *library, Call call, WORDS);

#endif
