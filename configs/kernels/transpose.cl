// B = the transpose of A, where A is m by n. Complex values are not conjugated.
//
// A tile is turned in local memory, so that reads and writes both run along rows.

#ifndef TILE
#define TILE 32  // side of the square that a work-group moves
#endif
#ifndef WORK
#define WORK 4  // elements that one work-item moves; divides TILE
#endif

#if TILE % WORK != 0
#error "WORK must divide TILE"
#endif

__kernel __attribute__((reqd_work_group_size(TILE, TILE / WORK, 1)))
void transpose(const uint m, const uint n, __global const element* restrict a,
               __global element* restrict b) {
  __local scalar tile[TILE][TILE + 1];  // the spare column spreads a column over the memory banks
  const size_t top = get_group_id(1) * TILE, left = get_group_id(0) * TILE;
  const uint x = get_local_id(0);

  for (uint w = 0; w < WORK; ++w) {
    const uint y = get_local_id(1) * WORK + w;
    if (top + y < m && left + x < n) tile[y][x] = LOAD(a, (top + y) * n + left + x);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (uint w = 0; w < WORK; ++w) {
    const uint y = get_local_id(1) * WORK + w;
    if (left + y < n && top + x < m) STORE(b, (left + y) * m + top + x, tile[x][y]);
  }
}
