/* A driver that is PoCL, except that all its devices have one name. The `basic` device lacks
 * images, so that the two differ in something that a compiler sees. */
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_icd.h>
#include <dlfcn.h>
#include <string.h>

static cl_icd_dispatch original, changed;

static void *pocl(const char *name) { return dlsym(dlopen("libpocl.so.2", RTLD_NOW), name); }

static cl_int device_info(cl_device_id device, cl_uint name, size_t size, void *value, size_t *out) {
  char real[256] = "";
  original.clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof real - 1, real, NULL);
  cl_int status = name == CL_DEVICE_NAME ? 0 : original.clGetDeviceInfo(device, name, size, value, out);
  if (name == CL_DEVICE_NAME && value) strcpy(value, "same");
  if (name == CL_DEVICE_NAME && out) *out = sizeof "same";
  if (name == CL_DEVICE_IMAGE_SUPPORT && value) *(cl_bool *)value = !strstr(real, "basic");
  return status;
}

static cl_int device_ids(cl_platform_id platform, cl_device_type type, cl_uint count,
                         cl_device_id *devices, cl_uint *out) {
  cl_uint found = 0;
  cl_int status = original.clGetDeviceIDs(platform, type, count, devices, &found);
  for (cl_uint i = 0; devices && i < count && i < found; i++) *(void **)devices[i] = &changed;
  if (out) *out = found;
  return status;
}

cl_int clGetPlatformInfo(cl_platform_id platform, cl_uint name, size_t size, void *value, size_t *out) {
  return original.clGetPlatformInfo(platform, name, size, value, out);
}

static cl_int platform_ids(cl_uint count, cl_platform_id *platforms, cl_uint *out) {
  void *(*address)(const char *) = pocl("clGetExtensionFunctionAddress");
  cl_int status = ((clIcdGetPlatformIDsKHR_fn)address("clIcdGetPlatformIDsKHR"))(count, platforms, out);
  if (platforms && !changed.clGetDeviceIDs) {
    changed = original = **(cl_icd_dispatch **)platforms[0];
    changed.clGetPlatformInfo = clGetPlatformInfo;
    changed.clGetDeviceInfo = device_info;
    changed.clGetDeviceIDs = device_ids;
    *(void **)platforms[0] = &changed;
  }
  return status;
}

void *clGetExtensionFunctionAddress(const char *name) {
  if (!strcmp(name, "clIcdGetPlatformIDsKHR")) return platform_ids;
  return ((void *(*)(const char *))pocl("clGetExtensionFunctionAddress"))(name);
}
