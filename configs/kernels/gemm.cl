// C = alpha * A B + beta * C, where A is m by k, B is k by n and C is m by n.
//
// A work-group owns a TILE_M by TILE_N tile of C, and walks along k in slices of TILE_K that it
// stages in local memory. A work-item keeps a WORK_M by WORK_N block of the tile in registers.

#ifndef TILE_M
#define TILE_M 32
#endif
#ifndef TILE_N
#define TILE_N 32
#endif
#ifndef TILE_K
#define TILE_K 16
#endif
#ifndef WORK_M
#define WORK_M 4
#endif
#ifndef WORK_N
#define WORK_N 4
#endif

#if TILE_M % WORK_M != 0 || TILE_N % WORK_N != 0
#error "WORK_M must divide TILE_M, and WORK_N must divide TILE_N"
#endif

#define GROUP_M (TILE_M / WORK_M)
#define GROUP_N (TILE_N / WORK_N)

__kernel __attribute__((reqd_work_group_size(GROUP_N, GROUP_M, 1)))
void gemm(const uint m, const uint n, const uint k, const scalar alpha, const scalar beta,
          __global const element* restrict a, __global const element* restrict b,
          __global element* restrict c) {
  __local scalar a_slice[TILE_M][TILE_K + 1];  // the spare column avoids bank conflicts
  __local scalar b_slice[TILE_K][TILE_N];
  const size_t top = get_group_id(1) * TILE_M, left = get_group_id(0) * TILE_N;
  const uint block_row = get_local_id(1) * WORK_M, block_column = get_local_id(0) * WORK_N;
  const uint item = get_local_id(1) * GROUP_N + get_local_id(0);

  scalar sums[WORK_M][WORK_N];
  for (uint i = 0; i < WORK_M; ++i) {
    for (uint j = 0; j < WORK_N; ++j) sums[i][j] = ZERO;
  }

  for (size_t start = 0; start < k; start += TILE_K) {
    // Zeros stand in for what lies past an edge, so the products below need no bounds checks.
    for (uint e = item; e < TILE_M * TILE_K; e += GROUP_M * GROUP_N) {
      const size_t row = top + e / TILE_K, column = start + e % TILE_K;
      a_slice[e / TILE_K][e % TILE_K] = row < m && column < k ? LOAD(a, row * k + column) : ZERO;
    }
    for (uint e = item; e < TILE_K * TILE_N; e += GROUP_M * GROUP_N) {
      const size_t row = start + e / TILE_N, column = left + e % TILE_N;
      b_slice[e / TILE_N][e % TILE_N] = row < k && column < n ? LOAD(b, row * n + column) : ZERO;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

#pragma unroll
    for (uint p = 0; p < TILE_K; ++p) {
#pragma unroll
      for (uint i = 0; i < WORK_M; ++i) {
#pragma unroll
        for (uint j = 0; j < WORK_N; ++j) {
          sums[i][j] += times(a_slice[block_row + i][p], b_slice[p][block_column + j]);
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  for (uint i = 0; i < WORK_M; ++i) {
    for (uint j = 0; j < WORK_N; ++j) {
      const size_t row = top + block_row + i, column = left + block_column + j;
      if (row < m && column < n) update(c, row * n + column, alpha, sums[i][j], beta);
    }
  }
}
