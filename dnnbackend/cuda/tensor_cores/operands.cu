// How a convolution's operands get to the tensor cores, and its sums to the result.
// Macros: a block has THREADS threads. X_RUN, W_RUN and Y_RUN say how many of an operand's channels
// one aligned access can move, or are 0 if those do not adjoin. RESULT and BIAS_TYPE are element types.
// FUSED says that there is an epilogue, and BIAS, SIDE_INPUT and ACTIVATION what is in it.
// A SMALL_W is read through the L1 cache, or all blocks would queue for the same few lines of L2.

struct Int {
  int64 field;
  DEVICE operator int() const { return int(field); }
};

struct Strides { Int outer, channel, spatial[3]; };

// The kernels read x and write y. For backward data, those stand for dy and dx.
struct Operands {
  Strides x_strides, w_strides, y_strides;  // the side input's are y's
  Int w_start;  // the offset of the first tap, which in a flipped filter is the last
  Int bias_stride;
  ActivationParameters activation;
  const T *x, *w;
  RESULT* y;
  const BIAS_TYPE* bias;
  const RESULT* side_input;
  double conv_scale, side_scale;
};

// Deals out a table to a block's threads. Adjacent threads take adjacent columns if those adjoin in
// memory, and else adjacent rows. A thread takes every ACROSS-th column of every DOWN-th row.
template <int COLUMNS, bool COLUMNS_ADJOIN> struct Deal {
  static constexpr int ACROSS = COLUMNS_ADJOIN ? COLUMNS : THREADS / 32, DOWN = THREADS / ACROSS;

  static DEVICE bool takes_part() { return THREADS % ACROSS == 0 || threadIdx.x < ACROSS * DOWN; }
  static DEVICE int column() { return COLUMNS_ADJOIN ? threadIdx.x % ACROSS : warp(); }
  static DEVICE int row() { return COLUMNS_ADJOIN ? threadIdx.x / ACROSS : lane(); }
};

// Fills a piece of shared memory with `count` channels, if that is positive, and then with zeros.
template <int RUN, bool THROUGH_L1 = false>
DEVICE void fetch(Piece& to, const T* from, int stride, int count) {
  if constexpr (RUN * sizeof(T) >= 4) {
    UNROLLED (int i = 0; i < PIECE; i += RUN)
      start_copy<THROUGH_L1>(Lanes<T, RUN>::at(&to, i), from + i, i < count);
  } else {
    Lanes<T, PIECE> piece;
    UNROLLED (int i = 0; i < PIECE; ++i) piece.lane[i] = i < count ? from[i * (RUN ? 1 : stride)] : T{};
    (Lanes<T, PIECE>&)to = piece;
  }
}

// Eight adjacent channels of one of y's pixels, of which `count` exist, and at least one.
struct Eight : Lanes<RESULT, 8> {
  static constexpr int RUN = Y_RUN ? Y_RUN : 1;
  using Run = Lanes<RESULT, RUN>;

  DEVICE void load(const RESULT* from, int stride, int count) {
    UNROLLED (int i = 0; i < 8; i += RUN)
      (Run&)this->lane[i] = i == 0 || i < count ? *(const Run*)(from + i * stride) : Run{};
  }
  DEVICE void store(RESULT* to, int stride, int count) const {
    UNROLLED (int i = 0; i < 8; i += RUN)
      if (i == 0 || i < count) *(Run*)(to + i * stride) = (const Run&)this->lane[i];
  }
};

constexpr int NOWHERE = -2147483647;  // the offset of a tile's pixel that is outside y

// A block's sums, for PIXELS pixels by FILTERS filters, and each in SHARES parts. They go through
// shared memory, so that they reach y in the order of its layout.
template <int PIXELS, int FILTERS, int SHARES = 1> struct TileSums {
  static constexpr int PITCH = FILTERS | 8;  // an odd multiple of 8 avoids bank conflicts
  alignas(16) Sum sums[SHARES][PIXELS][PITCH];
  Real biases[FILTERS];
  int y_offsets[PIXELS];

  // This thread's one of the biases for y's channels from `first` until `end`. Load it early.
  static DEVICE BIAS_TYPE bias(const Operands& a, int first, int end) {
    return BIAS ? a.bias[min(first + int(threadIdx.x), end - 1) * a.bias_stride] : BIAS_TYPE{};
  }

  // Keeps a product, whose first row and column are this pixel and filter.
  DEVICE void keep(const Sum (&product)[4], int pixel, int filter, int share = 0) {
    UNROLLED (int half = 0; half < 2; ++half)
      Lanes<Sum, 2>::at(sums[share][pixel + 8 * half + lane() / 4], filter + lane() % 4 * 2) =
          {product[2 * half], product[2 * half + 1]};
  }

  // Once every warp has kept its products, runs the epilogue and stores the results.
  template <class Locate>
  DEVICE void store(const Operands& a, int first, int end, BIAS_TYPE my_bias, Locate y_offset) {
    if (BIAS && threadIdx.x < FILTERS) biases[threadIdx.x] = widen(my_bias);
    UNROLLED (int start = 0; start < PIXELS; start += THREADS)
      if (const int pixel = start + threadIdx.x; pixel < PIXELS) y_offsets[pixel] = y_offset(pixel);
    __syncthreads();

    using Mine = Deal<FILTERS / 8, Y_RUN != 0>;
    constexpr int AT_ONCE = PIXELS <= Mine::DOWN ? 1 : SIDE_INPUT ? 4 : 2;  // pixels whose loads overlap
    const int stride = Y_RUN ? 1 : a.y_strides.channel;
    if (!Mine::takes_part()) return;
#pragma unroll 1
    for (int filter = 8 * Mine::column(); filter < FILTERS; filter += 8 * Mine::ACROSS) {
      const int channel = first + filter, count = end - channel;
      if (count <= 0) return;
      const auto bias = Lanes<Real, 8>::at(biases, filter);
#pragma unroll 1
      for (int start = Mine::row(); start < PIXELS; start += AT_ONCE * Mine::DOWN) {
        int offsets[AT_ONCE];
        Eight sides[AT_ONCE];
        UNROLLED (int i = 0; i < AT_ONCE; ++i) {
          offsets[i] = start + i * Mine::DOWN < PIXELS ? y_offsets[start + i * Mine::DOWN] : NOWHERE;
          if (SIDE_INPUT && offsets[i] != NOWHERE)
            sides[i].load(a.side_input + (offsets[i] + channel * stride), stride, count);
        }
        UNROLLED (int i = 0; i < AT_ONCE; ++i)
          if (offsets[i] != NOWHERE)
            results(a, start + i * Mine::DOWN, filter, bias, sides[i])
                .store(a.y + (offsets[i] + channel * stride), stride, count);
      }
    }
  }

  DEVICE Eight results(const Operands& a, int pixel, int filter,
                               const Lanes<Real, 8>& bias, const Eight& side) const {
    const Activation activation(Activation::ACTIVATION, a.activation);
    auto totals = Lanes<Sum, 8>::at(sums[0][pixel], filter);
    UNROLLED (int share = 1; share < SHARES; ++share) {
      const auto more = Lanes<Sum, 8>::at(sums[share][pixel], filter);
      UNROLLED (int i = 0; i < 8; ++i) totals.lane[i] += more.lane[i];
    }
    Eight y;
    UNROLLED (int i = 0; i < 8; ++i) {
      if constexpr (FUSED) {
        Real total = Real(a.conv_scale) * totals[i];
        if (BIAS) total += bias[i];
        if (SIDE_INPUT) total += Real(a.side_scale) * side[i];
        y.set(i, activation(total));
      } else {
        store_exactly(y.lane[i], totals.lane[i]);
      }
    }
    return y;
  }

  // An int32 sum has more digits than a Real.
  static DEVICE void store_exactly(int32& to, int32 sum) { to = sum; }
  template <class Element> static DEVICE void store_exactly(Element& to, Sum sum) { narrow(to, sum); }
};
