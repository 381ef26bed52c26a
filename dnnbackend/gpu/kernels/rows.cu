// Moves and masks the rows of packed matrices. Macro: T is the element type.

// Row r of the destination is row table[r] of the source. If that entry is negative, or there is
// no table, it is row r of the fallback, or zeros if there is no fallback.
struct GatherArguments {
  T* destination;
  const T *source, *fallback;
  const int32* table;
  int64 rows, width, in_vectors;
};

template <class Unit>
DEVICE void gather_in_units(const GatherArguments& a) {
  Unit* destination = reinterpret_cast<Unit*>(a.destination);
  const Unit* source = reinterpret_cast<const Unit*>(a.source);
  const Unit* fallback = reinterpret_cast<const Unit*>(a.fallback);
  const Index width = a.width / (sizeof(Unit) / sizeof(T));
  for (Index item = first_item(); item < a.rows * width; item += item_step()) {
    const Index row = a.table ? a.table[item / width] : -1;
    const Unit* from = row >= 0 ? source + row * width + item % width : fallback + item;
    destination[item] = row >= 0 || fallback ? *from : Unit{};
  }
}

struct alignas(16) Vector { int32 words[4]; };

KERNEL gather_rows(GatherArguments a) {
  if (a.in_vectors) gather_in_units<Vector>(a);
  else gather_in_units<T>(a);
}

// Row r of the data uses row table[r] of the mask, which ops/dropout.py defines.
struct DropoutArguments {
  void *destination, *source;
  const int32* table;
  int64 rows, width;
  unsigned long long key, first_position, threshold;
  double gain;
};

KERNEL drop_out(DropoutArguments a) {
  const Index width = a.width;
  for (Index item = first_item(); item < a.rows * width; item += item_step()) {
    const unsigned long long position = a.first_position + a.table[item / width] * a.width + item % width;
    unsigned long long z = a.key + (position + 1) * 0x9E3779B97F4A7C15ull;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ z >> 27) * 0x94D049BB133111EBull;
    const Real factor = (z ^ z >> 31) >> (64 - RANDOM_BITS) >= a.threshold ? a.gain : 0;
    Lanes<T, 1>::at(a.destination, item).set(0, factor * Lanes<T, 1>::at(a.source, item)[0]);
  }
}
