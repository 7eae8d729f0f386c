/* Like a Pixel's library, this exports none of OpenCL's functions, and hands them out once enabled. */
#include <dlfcn.h>
#include <stddef.h>

static void *real;

void enableOpenCL(void) { real = dlopen(REAL_LIBRARY, RTLD_LAZY); }
void *loadOpenCLPointer(const char *name) { return real ? dlsym(real, name) : NULL; }
