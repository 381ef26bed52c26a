// Hopper's copy engine (TMA), and the barriers in shared memory on which its loads complete.
// Shared memory is named by 32-bit addresses.

struct alignas(64) TensorMap {
  int64 opaque[16];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" :: "l"(this) : "memory"); }
};

// The same place in another block of the cluster.
DEVICE unsigned in_block(int rank, unsigned address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// A phase ends when all arrivals have been made and all expected bytes have landed.
struct Barrier {
  unsigned address;

  DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory");
  }
  DEVICE void arrive_and_expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(address), "r"(bytes) : "memory");
  }
  // Waits for the end of a phase, which must be the current one or the one before.
  DEVICE void wait(int parity) const {
    asm volatile("{ .reg .pred ended; again:"
                 "  mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
                 :: "r"(address), "r"(parity) : "memory");
  }
};

// True in one lane of a warp, always the same. The compiler then uses uniform registers for copies.
DEVICE bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred is; elect.sync _|is, 0xffffffff; selp.b32 %0, 1, 0, is; }" : "=r"(elected));
  return elected;
}

// Lets the copy engine see this thread's earlier accesses to shared memory.
DEVICE void fence_for_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Lets the cluster see the barriers that this thread has made.
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE void send_to_block(int rank, unsigned to, const float* four, Barrier done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
               :: "r"(in_block(rank, to)), "r"(in_block(rank, done.address)),
                  "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]) : "memory");
}

// Only a hint to the L2 cache, so it is harmless while an earlier kernel still writes those bytes.
DEVICE void prefetch_bytes(const void* from, int count) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"(count) : "memory");
}

// A load reads zeros beyond the tensor's edges, and a store writes nothing there.

struct Pixel { int across, down, sample; };  // a matrix is an image that is one pixel high

DEVICE void load_box(unsigned to, const TensorMap& map, Barrier done, int channel, Pixel first) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2];"
               :: "r"(to), "l"(&map), "r"(done.address), "r"(channel), "r"(first.across),
                  "r"(first.down), "r"(first.sample) : "memory");
}

DEVICE void load_filters(unsigned to, const TensorMap& map, Barrier done, int channel, int filter,
                         int tap) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5}], [%2];"
               :: "r"(to), "l"(&map), "r"(done.address), "r"(channel), "r"(filter), "r"(tap) : "memory");
}

// Loads one tap of each window, from the one whose corner is `first` on.
DEVICE void load_taps(unsigned to, const TensorMap& map, Barrier done, int channel, Pixel first,
                      unsigned short across, unsigned short down) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
               :: "r"(to), "l"(&map), "r"(done.address), "r"(channel), "r"(first.across),
                  "r"(first.down), "r"(first.sample), "h"(across), "h"(down) : "memory");
}

DEVICE void store_box(unsigned from, const TensorMap& map, int channel, Pixel first) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
               "cp.async.bulk.commit_group;"
               :: "r"(from), "l"(&map), "r"(channel), "r"(first.across), "r"(first.down),
                  "r"(first.sample) : "memory");
}

// Waits until all but this thread's last PENDING stores have read their shared memory.
template <int PENDING> DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory");
}
