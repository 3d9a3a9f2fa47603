// Types and arithmetic shared by every routine. Join this file before the routine's own.
//
// PRECISION picks two types: `element`, which buffers hold, and `scalar`, which kernels compute in
// and take as arguments. They differ only in half precision, which computes in float.
// Matrices are dense and row-major.

#ifndef PRECISION
#define PRECISION 32
#endif

#if PRECISION == 64 || PRECISION == 6464
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#if PRECISION == 16
typedef half element;
typedef float scalar;
#elif PRECISION == 32
typedef float element;
typedef float scalar;
#elif PRECISION == 64
typedef double element;
typedef double scalar;
#elif PRECISION == 3232
typedef float2 element;
typedef float2 scalar;
#elif PRECISION == 6464
typedef double2 element;
typedef double2 scalar;
#else
#error "PRECISION must be 16, 32, 64, 3232 or 6464"
#endif

#define ZERO ((scalar)(0))

#if PRECISION == 16
// Half is only stored, so these core built-ins serve devices with or without cl_khr_fp16.
#define LOAD(buffer, index) vload_half((index), (buffer))
#define STORE(buffer, index, value) vstore_half((value), (index), (buffer))
#else
#define LOAD(buffer, index) ((buffer)[index])
#define STORE(buffer, index, value) ((buffer)[index] = (value))
#endif

#if PRECISION == 3232 || PRECISION == 6464
#define IS_ZERO(value) ((value).x == 0 && (value).y == 0)
scalar times(const scalar a, const scalar b) {
  return (scalar)(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}
#else
#define IS_ZERO(value) ((value) == 0)
scalar times(const scalar a, const scalar b) { return a * b; }
#endif

// out[index] = alpha * sum + beta * out[index]. As in BLAS, a zero beta means that `out` is not
// read, so it may start uninitialised.
void update(__global element* out, const size_t index, const scalar alpha, const scalar sum,
            const scalar beta) {
  scalar value = times(alpha, sum);
  if (!IS_ZERO(beta)) value += times(beta, LOAD(out, index));
  STORE(out, index, value);
}

// Leaves in sums[0] the total of `value` over `lanes` work-items, a power of two. Only lane 0 may
// read it. Every work-item of the group must make the call.
void reduce(__local scalar* sums, const uint lane, const uint lanes, const scalar value) {
  sums[lane] = value;
  for (uint step = lanes / 2; step > 0; step /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane < step) sums[lane] += sums[lane + step];
  }
}
