// What happens to a matrix x before a warpgroup multiplies it. It is done in registers.
// Macros: X_NORM says that there is a batch norm, X_ACTIVATION follows it, and then GATE says that
// each channel of each sample has a factor.

struct Norm { const float *scale, *offset, *mean, *variance; };

// A batch norm as a table of lines. An entry has the slopes of two channels, then their intercepts.
DEVICE void fill_lines(float4* lines, Norm norm, float epsilon, int first, int end, int channels,
                       int threads) {
  using Four = Lanes<float, 4>;
#pragma unroll 2
  for (int channel = first + 4 * threadIdx.x; channel < end; channel += 4 * threads) {
    const int c = min(channel, channels - 4);  // those beyond the last meet zeros in w
    const Four scale = Four::at(norm.scale, c), offset = Four::at(norm.offset, c);
    const Four mean = Four::at(norm.mean, c), variance = Four::at(norm.variance, c);
    float slopes[4], intercepts[4];
    UNROLLED (int i = 0; i < 4; ++i) {
      slopes[i] = channel < channels ? scale[i] * rsqrtf(variance[i] + epsilon) : 0;
      intercepts[i] = channel < channels ? offset[i] - slopes[i] * mean[i] : 0;
    }
    UNROLLED (int i = 0; i < 4; i += 2)
      lines[(channel - first + i) / 2] = {slopes[i], slopes[i + 1], intercepts[i], intercepts[i + 1]};
  }
}

DEVICE unsigned times(float16, unsigned pair, unsigned factors) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}
DEVICE unsigned times(bfloat16, unsigned pair, unsigned factors) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

// A warp's 16 rows of one step. `row` is the address of the row that this lane names, `gates` that
// of its sample's gates, and `lines` are the step's.
DEVICE void load_transformed(Fragments& to, unsigned row, unsigned gates, const float4* lines,
                             const Activation& activation) {
  UNROLLED (int part = 0; part < DEPTH / 16; ++part) {
    const int offset = (2 * part + lane() / 16) * sizeof(Piece);
    unsigned factors[4];
    load_pairs(to[part], swizzled<ROW_BYTES>(row + offset));
    if (GATE) load_pairs(factors, swizzled<ROW_BYTES>(gates + offset));
    UNROLLED (int i = 0; i < 4; ++i) {
      unsigned& pair = to[part][i];
      float first = half_of(pair, 0), second = half_of(pair, 1);
      if (X_NORM) {
        const float4 line = lines[8 * part + i / 2 * 4 + lane() % 4];
        first = line.x * first + line.z, second = line.y * second + line.w;
      }
      if (X_NORM || Activation::X_ACTIVATION != Activation::IDENTITY)
        pair = pair_of(T{}, activation(first), activation(second));
      if (GATE) pair = times(T{}, pair, factors[i]);
    }
  }
}
