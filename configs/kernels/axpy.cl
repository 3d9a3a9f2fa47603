// y = alpha * x + y, for vectors of n elements.

#ifndef GROUP_SIZE
#define GROUP_SIZE 128  // work-items in a group
#endif
#ifndef WORK
#define WORK 1  // elements that one work-item updates
#endif

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void axpy(const uint n, const scalar alpha, __global const element* restrict x,
          __global element* restrict y) {
  const size_t first = get_group_id(0) * (GROUP_SIZE * WORK) + get_local_id(0);
  for (uint w = 0; w < WORK; ++w) {
    const size_t i = first + w * GROUP_SIZE;
    if (i < n) STORE(y, i, times(alpha, LOAD(x, i)) + LOAD(y, i));
  }
}
