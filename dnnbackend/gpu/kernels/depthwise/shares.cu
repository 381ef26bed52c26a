// Adds up, in a fixed order, the shares of a sum that the blocks of another kernel left.
// Macros: T is the result's type, and a block has TEAMS threads for each of its WIDTH results.

struct Arguments {
  Axes<2> axes;  // of one share, and of the result
  int64 origin, shares, accumulate;
  const Real* scratch;
  T* result;
};

KERNEL add_shares(const Arguments arguments) {
  __shared__ Real totals[TEAMS][WIDTH];
  const int column = threadIdx.x % WIDTH, team = threadIdx.x / WIDTH;
  const Index count = arguments.axes.count, item = Index(blockIdx.x) * WIDTH + column;
  Real total = 0;
  if (item < count) {
#pragma unroll 8
    for (int share = team; share < int(arguments.shares); share += TEAMS)
      total += arguments.scratch[int64(share) * count + item];
  }
  Index offsets[2] = {0, Index(arguments.origin)};
  arguments.axes.advance(offsets, item);
  totals[team][column] = total;
  __syncthreads();
  if (team > 0 || item >= count) return;
#pragma unroll
  for (int other = 1; other < TEAMS; ++other) total += totals[other][column];
  T& to = arguments.result[offsets[1]];
  narrow(to, arguments.accumulate ? widen(to) + total : total);
}
