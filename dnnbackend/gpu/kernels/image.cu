// Tensors of shape (N, C, D, H, W) with any strides.
// Macros: T is the element type, and LANES the number of channels per thread. With CHANNELS_LAST
// those are one vector, and adjacent threads take adjacent channels instead of adjacent positions.
// Only the last SPATIAL of the three spatial axes are in use.

#define FOR_LANES _Pragma("unroll") for (int lane = 0; lane < LANES; ++lane)

using Values = Lanes<T, LANES>;

struct Position { Index n, c, at[3]; };

struct Image {
  int64 items;  // the sizes' product
  Radix sizes[5];  // with the channels counted in vectors
  int64 strides[5];

  DEVICE Index count() const { return items; }
  DEVICE Index size(int axis) const { return axis >= 2 && axis < 5 - SPATIAL ? 1 : sizes[axis].value; }
  DEVICE Index offset(const Position& p) const {
    return p.n * Index(strides[0]) + p.c * Index(strides[1]) + p.at[0] * Index(strides[2]) +
           p.at[1] * Index(strides[3]) + p.at[2] * Index(strides[4]);
  }
  template <class E> DEVICE Lanes<E, LANES> load(const E* data, const Position& p) const {
    if (CHANNELS_LAST) return Lanes<E, LANES>::at(data, offset(p));
    Lanes<E, LANES> values;
    FOR_LANES values.lane[lane] = data[offset(p) + lane * Index(strides[1])];
    return values;
  }
  template <class E> DEVICE void store(E* data, const Position& p, Lanes<E, LANES> values) const {
    if (CHANNELS_LAST) Lanes<E, LANES>::at(data, offset(p)) = values;
    else FOR_LANES data[offset(p) + lane * Index(strides[1])] = values.lane[lane];
  }
  DEVICE int32 spatial_index(const Position& p) const {
    return (p.at[0] * size(3) + p.at[1]) * size(4) + p.at[2];
  }
  DEVICE Position position(Index item) const {
    Position p;
    if (CHANNELS_LAST) p.c = sizes[1].take(item) * LANES;
    for (int axis = 2; axis >= 0; --axis)
      p.at[axis] = axis < 3 - SPATIAL ? 0 : sizes[2 + axis].take(item);
    if (!CHANNELS_LAST) p.c = sizes[1].take(item) * LANES;
    p.n = item;
    return p;
  }
};

// A range of spatial positions. FOR_EACH moves a Position through it in row-major order.
struct Box {
  Index low[3], high[3];

  DEVICE bool contains(const Position& p) const {
    bool inside = true;
    for (int axis = 3 - SPATIAL; axis < 3; ++axis)
      inside &= p.at[axis] >= low[axis] && p.at[axis] < high[axis];
    return inside;
  }
};

#define FOR_EACH(p, box)                                              \
  for (p.at[0] = box.low[0]; p.at[0] < box.high[0]; ++p.at[0])        \
    for (p.at[1] = box.low[1]; p.at[1] < box.high[1]; ++p.at[1])      \
      for (p.at[2] = box.low[2]; p.at[2] < box.high[2]; ++p.at[2])

DEVICE int64 clamped(int64 x, int64 low, int64 high) { return x < low ? low : x > high ? high : x; }
