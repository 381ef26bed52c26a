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

// A warp's 16 by 16 elements of x, with what transforms them.
struct Fragment {
  unsigned pairs[4], factors[4];
  float4 lines[2];

  // `row` is the address of the row that this lane names, and `gates` that of its sample's gates.
  DEVICE void load(unsigned row, unsigned gates, const float4* steps_lines, int part) {
    const int offset = (2 * part + lane() / 16) * sizeof(Piece);
    load_pairs(pairs, swizzled<ROW_BYTES>(row + offset));
    if (GATE) load_pairs(factors, swizzled<ROW_BYTES>(gates + offset));
    if (X_NORM) UNROLLED (int i = 0; i < 2; ++i) lines[i] = steps_lines[8 * part + 4 * i + lane() % 4];
  }

  DEVICE void transform(unsigned (&to)[4], const Activation& activation) const {
    UNROLLED (int i = 0; i < 4; ++i) {
      float first = half_of(pairs[i], 0), second = half_of(pairs[i], 1);
      if (const float4& line = lines[i / 2]; X_NORM)
        first = line.x * first + line.z, second = line.y * second + line.w;
      const bool is_changed = X_NORM || activation.mode != Activation::IDENTITY;
      to[i] = is_changed ? activated_pair(activation, first, second) : pairs[i];
      if (GATE) to[i] = times(T{}, to[i], factors[i]);
    }
  }
};
