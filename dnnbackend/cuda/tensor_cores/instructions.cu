// The instructions of Ampere and later that feed and run the tensor cores.
// Macros: T is the element type, SUM the type of its sums, and MMA the instruction for them.

// Operands move in pieces of 16 bytes. One product is two pieces deep, whatever the type.
using Piece = uint4;
using Sum = SUM;
constexpr int PIECE = sizeof(Piece) / sizeof(T);

#define UNROLLED _Pragma("unroll") for

DEVICE int warp() { return threadIdx.x / 32; }
DEVICE int lane() { return threadIdx.x % 32; }
DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Only a hint to the L2 cache, so it is harmless while an earlier kernel still writes there.
DEVICE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" :: "l"(line)); }

// Starts to copy 4, 8 or 16 bytes to shared memory, or to write zeros if the source does not exist.
template <bool THROUGH_L1, class To> DEVICE void start_copy(To& to, const T* from, bool exists) {
  const unsigned address = shared_address(&to), bytes = exists ? sizeof(To) : 0;
  if constexpr (THROUGH_L1 || sizeof(To) < sizeof(Piece))
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                 :: "r"(address), "l"(from), "r"(bytes), "n"(sizeof(To)) : "memory");
  else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(address), "l"(from), "r"(bytes) : "memory");
}

// A thread's copies form batches. It can wait until only its last PENDING batches are unfinished.
DEVICE void end_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_batches() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// A warp loads matrices of eight pieces. Lane i names row i % 8 of matrix i / 8.
DEVICE void load_matrices(unsigned (&to)[4], const Piece& row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(&row)) : "memory");
}
DEVICE void load_matrices(unsigned (&to)[2], const Piece& row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(to[0]), "=r"(to[1]) : "r"(shared_address(&row)) : "memory");
}
DEVICE void load_transposed(unsigned (&to)[4], const Piece& row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(&row)) : "memory");
}
DEVICE void load_transposed(unsigned (&to)[2], const Piece& row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(to[0]), "=r"(to[1]) : "r"(shared_address(&row)) : "memory");
}

// One product: a warp multiplies 16 rows by 8 columns. `rows` has the upper and the lower eight
// rows' first pieces, then their second pieces. `columns` has the first, then the second pieces.
// Lane i gets the sums of rows i / 4 and i / 4 + 8, each with columns i % 4 * 2 and the next.
DEVICE void multiply_add(float (&sums)[4], const unsigned (&rows)[4], const unsigned* columns) {
  asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(columns[0]), "r"(columns[1]));
}
DEVICE void multiply_add(int32 (&sums)[4], const unsigned (&rows)[4], const unsigned* columns) {
  asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(columns[0]), "r"(columns[1]));
}
