// Tensors of shape (N, C, D, H, W) with any strides.
// Macros: T is the element type, and LANES the number of channels per thread. With CHANNELS_LAST,
// adjacent threads take adjacent channels instead of adjacent positions.

using Values = Lanes<T, LANES>;

struct Position { Index n, c, at[3]; };

struct Image {
  int64 sizes[5], strides[5];

  DEVICE Index count() const {
    return sizes[0] * (sizes[1] / LANES) * sizes[2] * sizes[3] * sizes[4];
  }
  DEVICE Index offset(const Position& p) const {
    return p.n * Index(strides[0]) + p.c * Index(strides[1]) + p.at[0] * Index(strides[2]) +
           p.at[1] * Index(strides[3]) + p.at[2] * Index(strides[4]);
  }
  DEVICE int32 spatial_index(const Position& p) const {
    return (p.at[0] * Index(sizes[3]) + p.at[1]) * Index(sizes[4]) + p.at[2];
  }
  DEVICE Position position(Index item) const {
    Position p;
    if (CHANNELS_LAST) p.c = take(item, sizes[1] / LANES) * LANES;
    for (int axis = 2; axis >= 0; --axis) p.at[axis] = take(item, sizes[2 + axis]);
    if (!CHANNELS_LAST) p.c = take(item, sizes[1]);
    p.n = item;
    return p;
  }
  static DEVICE Index take(Index& item, Index size) {
    const Index digit = item % size;
    item /= size;
    return digit;
  }
};

// A range of spatial positions. FOR_EACH moves a Position through it in row-major order.
struct Box { Index low[3], high[3]; };

#define FOR_EACH(p, box)                                              \
  for (p.at[0] = box.low[0]; p.at[0] < box.high[0]; ++p.at[0])        \
    for (p.at[1] = box.low[1]; p.at[1] < box.high[1]; ++p.at[1])      \
      for (p.at[2] = box.low[2]; p.at[2] < box.high[2]; ++p.at[2])

#define FOR_LANES _Pragma("unroll") for (int lane = 0; lane < LANES; ++lane)

DEVICE int64 clamped(int64 x, int64 low, int64 high) { return x < low ? low : x > high ? high : x; }
