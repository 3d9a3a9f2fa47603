// result[0] = the sum of x[i] * y[i] over n elements. Complex values are not conjugated.
//
// dot_partial leaves one sum per work-group, then a single group of dot_total adds those up.

#ifndef GROUP_SIZE
#define GROUP_SIZE 128  // work-items in a group, a power of two
#endif
#ifndef WORK
#define WORK 16  // products that one work-item adds
#endif

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void dot_partial(const uint n, __global const element* restrict x,
                 __global const element* restrict y, __global scalar* restrict partials) {
  __local scalar sums[GROUP_SIZE];
  const uint lane = get_local_id(0);
  const size_t first = get_group_id(0) * (GROUP_SIZE * WORK) + lane;

  scalar sum = ZERO;
  for (uint w = 0; w < WORK; ++w) {
    const size_t i = first + w * GROUP_SIZE;
    if (i < n) sum += times(LOAD(x, i), LOAD(y, i));
  }
  reduce(sums, lane, GROUP_SIZE, sum);
  if (lane == 0) partials[get_group_id(0)] = sums[0];
}

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void dot_total(const uint count, __global const scalar* restrict partials,
               __global element* restrict result) {
  __local scalar sums[GROUP_SIZE];
  const uint lane = get_local_id(0);

  scalar sum = ZERO;
  for (size_t i = lane; i < count; i += GROUP_SIZE) sum += partials[i];
  reduce(sums, lane, GROUP_SIZE, sum);
  if (lane == 0) STORE(result, 0, sums[0]);
}
