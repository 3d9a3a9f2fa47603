// y = alpha * A x + beta * y, where A is m by n.

#ifndef LANES
#define LANES 32  // work-items that share a row, a power of two
#endif
#ifndef ROWS
#define ROWS 4  // rows in a work-group
#endif

__kernel __attribute__((reqd_work_group_size(LANES, ROWS, 1)))
void gemv(const uint m, const uint n, const scalar alpha, const scalar beta,
          __global const element* restrict a, __global const element* restrict x,
          __global element* restrict y) {
  __local scalar sums[ROWS][LANES];
  const uint lane = get_local_id(0);
  const size_t row = get_global_id(1);

  scalar sum = ZERO;
  if (row < m) {
    for (size_t i = lane; i < n; i += LANES) sum += times(LOAD(a, row * n + i), LOAD(x, i));
  }
  reduce(sums[get_local_id(1)], lane, LANES, sum);
  if (lane == 0 && row < m) update(y, row, alpha, sums[get_local_id(1)][0], beta);
}
