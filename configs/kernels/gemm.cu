// c = a * b for row-major n x n matrices. Launch blocks of TILE x TILE threads, each of which
// makes WORK x WORK elements, in a square grid that covers n.
template <typename T>
__global__ void gemm(int n, const T *a, const T *b, T *c) {
  constexpr int SIDE = TILE * WORK;
  __shared__ T left[SIDE][TILE], right[TILE][SIDE];
  const int x = threadIdx.x, y = threadIdx.y;
  const int column = blockIdx.x * SIDE + x, row = blockIdx.y * SIDE + y;
  T sum[WORK][WORK] = {};

  for (int start = 0; start < n; start += TILE) {
#pragma unroll
    for (int w = 0; w < WORK; w++) {
      const int i = row + w * TILE, j = column + w * TILE;
      left[y + w * TILE][x] = i < n && start + x < n ? a[(size_t)i * n + start + x] : T(0);
      right[y][x + w * TILE] = j < n && start + y < n ? b[(size_t)(start + y) * n + j] : T(0);
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < TILE; k++)
#pragma unroll
      for (int v = 0; v < WORK; v++)
#pragma unroll
        for (int w = 0; w < WORK; w++) sum[v][w] += left[y + v * TILE][k] * right[k][x + w * TILE];
    __syncthreads();
  }
  for (int v = 0; v < WORK; v++)
    for (int w = 0; w < WORK; w++) {
      const int i = row + v * TILE, j = column + w * TILE;
      if (i < n && j < n) c[(size_t)i * n + j] = sum[v][w];
    }
}
