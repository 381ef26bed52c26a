// Forward convolution with its fused steps, and backward data. It follows tiles.cu.
// Macros: MAX_LANES bounds a block's lanes, and UNROLLS says whether to unroll the loop over rows.
// SCALED, BIAS, BATCH_NORM and SIDE_INPUT are flags; BIAS_TYPE and SIDE_ACCESS go with them.

struct Arguments {
  Grid grid;
  Image source_image, result_image, side_image;
  Filter filter_strides;
  int64 bias_stride, scale_stride, offset_stride, mean_stride, variance_stride;
  double epsilon;
  ActivationParameters activation;
  void* scratch;
  const T *source, *filter;
#if BIAS
  const BIAS_TYPE* bias;
#endif
#if BATCH_NORM
  const Real *scale, *offset, *mean, *variance;
#endif
#if SIDE_INPUT
  const RESULT* side_input;
#endif
  RESULT* result;
#if SCALED
  double conv_scale, side_scale;
#endif
};

constexpr int FILTER_ROWS = Depth::TAPS * Rows::TAPS;

// One lane's weights, widened, with its channels innermost. An odd length avoids bank conflicts.
using Weights = Lanes<Sum, OUTS>;
using LaneFilter = Weights[FILTER_ROWS * GROUP_INS * Columns::TAPS | 1];

template <class Element> DEVICE Sum as_sum(Element x) { return widen(x); }
DEVICE Sum as_sum(int8 x) { return x; }

// A thread moves whole rows of taps. Where it has many, it loads several before it stores one.
DEVICE void stage_filters(LaneFilter* staged, const Arguments& arguments, const Place& place) {
  constexpr unsigned ROWS_PER_OUT = GROUP_INS * FILTER_ROWS;
  constexpr unsigned BATCH = PASSES > 2 ? 5 : FILTER_ROWS > 5 ? 3 : FILTER_ROWS > 3 ? 2 : 1;
  const Filter& strides = arguments.filter_strides;
  const unsigned count = place.lanes_used * OUTS * ROWS_PER_OUT;
#pragma unroll 1
  for (unsigned first = threadIdx.x; first < count; first += BATCH * blockDim.x) {
    T taps[BATCH][Columns::TAPS];
    Sum* places[BATCH];
    UNROLLED(at, BATCH) {
      const unsigned item = min(first + at * blockDim.x, count - 1), row = item % FILTER_ROWS;
      const unsigned out = item / ROWS_PER_OUT, in = item / FILTER_ROWS % GROUP_INS;
      const T* from = arguments.filter + strides.row_at(place.first_lane * OUTS + out, in,
                                                        row / Rows::TAPS, row % Rows::TAPS);
      UNROLLED(tap, Columns::TAPS) taps[at][tap] = from[tap * Index(strides.column_stride)];
      places[at] = &staged[out / OUTS][(row * GROUP_INS + in) * Columns::TAPS].lane[out % OUTS];
    }
    UNROLLED(at, BATCH) if (first + at * blockDim.x < count)
      UNROLLED(tap, Columns::TAPS) places[at][tap * OUTS] = as_sum(taps[at][tap]);
  }
}

// Adds one source row, under one row of the filter, to one row of the tile.
DEVICE void add_row(ResultRow::Values& sums, const SourceRow::Values& source,
                    const Weights* filter_row) {
  UNROLLED(term, TERMS) UNROLLED(tap, Columns::TAPS) {
    const Weights weights = filter_row[term * Columns::TAPS + tap];
    UNROLLED(cell, Columns::COUNT_OUT / Columns::CELL) {
      const int in = Columns::in(tap, cell), column = Columns::out(tap, cell);
      UNROLLED(out, OUTS)
        sums[column][out] += weights.lane[out] * source[in][channel_in(out, term)];
    }
  }
}

// The steps between a channel's sum and its activation.
struct Epilogue {
  Real conv_scale = 1, side_scale = 1, bias, mean, factor, offset;

  DEVICE void load(const Arguments& arguments, int channel) {
#if SCALED
    conv_scale = arguments.conv_scale, side_scale = arguments.side_scale;
#endif
#if BIAS
    bias = widen(arguments.bias[channel * Index(arguments.bias_stride)]);
#endif
#if BATCH_NORM
    const Real variance = arguments.variance[channel * Index(arguments.variance_stride)];
    const Real scale = arguments.scale[channel * Index(arguments.scale_stride)];
    factor = scale / sqrt(variance + Real(arguments.epsilon));
    mean = arguments.mean[channel * Index(arguments.mean_stride)];
    offset = arguments.offset[channel * Index(arguments.offset_stride)];
#endif
  }

  DEVICE Real operator()(Sum sum, Sum side) const {
    Real value = conv_scale * Real(sum);
    if (BIAS) value += bias;
    if (BATCH_NORM) value = (value - mean) * factor + offset;
    return SIDE_INPUT ? value + side_scale * Real(side) : value;
  }
};

template <class Element> DEVICE void finish(Element& to, Sum, Real value) { narrow(to, value); }
DEVICE void finish(int32& to, Sum sum, Real) { to = sum; }  // a plain int8 convolution is exact

KERNEL __launch_bounds__(THREADS, RESIDENT_BLOCKS) convolve(const Arguments arguments) {
  __shared__ LaneFilter staged[MAX_LANES];
  const Grid& grid = arguments.grid;
  Place place(grid);
  const int index = place.block * int(grid.workers.value) + place.worker;
  const bool has_work = place.lane < place.lanes_used && index < int(grid.tile_count);
  // A spare thread helps to stage the filters. Until then it repeats another's loads.
  place.lane = min(int(place.lane), place.lanes_used - 1);
  const Tile tile(grid, min(index, int(grid.tile_count) - 1));
  WAIT_FOR_EARLIER_KERNELS();
  LET_NEXT_KERNEL_START();

  // These loads are in flight while the filters are staged.
  SourceRows rows(arguments.source, arguments.source_image, tile, place.first_in());
  Epilogue epilogues[OUTS];
  UNROLLED(out, OUTS) epilogues[out].load(arguments, place.first_out() + out);
  stage_filters(staged, arguments, place);
  __syncthreads();
  if (!has_work) return;

  ResultRow::Values sums[RESULT_ROWS] = {};
  constexpr int ROWS_UNROLLED = UNROLLS ? SourceRows::COUNT : 1;
#pragma unroll 1
  for (int pass = 0; pass < PASSES; ++pass) {
#pragma unroll ROWS_UNROLLED
    for (int in = 0; in < SourceRows::COUNT; ++in) {
      SourceRow::Values source;
      rows.take(source, in, pass, PASSES);
      UNROLLED(row, RESULT_ROWS) {
        const int depth_tap = Depth::tap(unsigned(in) / Rows::COUNT_IN, row / Rows::COUNT_OUT);
        const int row_tap = Rows::tap(unsigned(in) % Rows::COUNT_IN, row % Rows::COUNT_OUT);
        const int first = (depth_tap * Rows::TAPS + row_tap) * GROUP_INS + pass * TERMS;
        if (within(depth_tap, Depth::TAPS) && within(row_tap, Rows::TAPS))
          add_row(sums[row], source, &staged[place.lane][first * Columns::TAPS]);
      }
    }
  }

  const Activation activation(Activation::ACTIVATION, arguments.activation);
  Strip<RESULT, OUTS, Columns::COUNT_OUT, Columns::GAP_OUT, 0, SIDE_ACCESS> sides[RESULT_ROWS] = {};
#if SIDE_INPUT
  UNROLLED(row, RESULT_ROWS) {
    const RowStart start = result_row(tile, place.first_out(), row);
    sides[row].load(arguments.side_input, arguments.side_image, start);
  }
#endif
  UNROLLED(row, RESULT_ROWS) {
    ResultRow::Values side;
    sides[row].unpack(side);
    RESULT results[Columns::COUNT_OUT][OUTS];
    UNROLLED(column, Columns::COUNT_OUT) UNROLLED(out, OUTS) {
      const Sum sum = sums[row][column][out];
      finish(results[column][out], sum, activation(epilogues[out](sum, side[column][out])));
    }
    const RowStart start = result_row(tile, place.first_out(), row);
    ResultRow::store(results, arguments.result, arguments.result_image, start);
  }
}
