// How threads hold vectors in registers, and exchange values.

#define FOR(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

// An input's vector. 16-bit values stay in pairs, or the compiler would give each a register.
template <class T, int N, bool PAIRED = sizeof(T) == 2 && N != 1> struct Loaded {
  Lanes<T, N> values;
  DEVICE void load(const void* data, Index offset) { values = values.at(data, offset); }
  DEVICE Real operator[](int lane) const { return values[lane]; }
};
template <class T, int N> struct Loaded<T, N, true> {
  Lanes<unsigned, N / 2> values;
  DEVICE void load(const void* data, Index offset) { values = values.at((T*)data + offset, 0); }
  DEVICE Real operator[](int lane) const {
    return widen(T{(unsigned short)(values.lane[lane / 2] >> lane % 2 * 16)});
  }
};

// The value of the thread whose number differs from this one's in the bits of `mask`.
template <class T> DEVICE T exchanged(T value, int mask) {
#ifdef __CUDA_ARCH__
  return __shfl_xor_sync(~0u, value, mask);
#else
  auto words = __builtin_bit_cast(Lanes<int, sizeof(T) / 4>, value);
  for (int& word : words.lane) word = __builtin_amdgcn_ds_bpermute((threadIdx.x ^ mask) * 4, word);
  return __builtin_bit_cast(T, words);
#endif
}
