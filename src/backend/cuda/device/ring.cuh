#pragma once

// The pipeline of every tensor-core kernel. Producer threads fill a ring of shared-memory stages with
// asynchronous copies, and run ahead from one tile to the next; groups of four consumer warps drain it.

#include "backend/cuda/device/basics.cuh"

namespace halfbyte::cuda {

/// An address in shared memory.
using Shared = std::uint32_t;

inline constexpr int kGroupThreads = 128;

/// The start of dynamic shared memory, aligned for swizzling.
HB_DEVICE Shared shared_base() {
  extern __shared__ __align__(1024) std::byte dynamic_shared[];
  return static_cast<Shared>(__cvta_generic_to_shared(dynamic_shared));
}

template <typename T>
HB_DEVICE T& at(Shared address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

HB_DEVICE void copy_16(Shared to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

/// Unless `is_real` it writes zeros, and `from` may be anything.
HB_DEVICE void copy_or_zero_16(Shared to, const void* from, bool is_real) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(
          to),
      "l"(from), "r"(is_real ? 1 : 0)
      : "memory");
}

/// Copies the first `bytes` of 16, and fills the rest with zeros. That takes a dozen instructions, where the
/// two above take one, and a producer's instructions soon bound its pipeline.
HB_DEVICE void copy_ragged(Shared to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

HB_DEVICE void copy_4(Shared to, const void* from, int bytes = 4) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

/// Hopper: counts its bytes at `barrier`. L2 gives up first what has had its last use.
HB_DEVICE void copy_bulk(Shared to, const void* from, int bytes, Shared barrier, bool is_last_use) {
  std::uint64_t first;
  std::uint64_t normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(is_last_use ? first : normal)
      : "memory");
}

/// Hopper: bulk copies and `wgmma` see what this thread has written to shared memory so far.
HB_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Hopper: true in one lane of a warp, and the assembler knows that.
HB_DEVICE bool is_elected() {
  int is_own = 0;
  asm volatile("{ .reg .pred own; elect.sync _|own, -1; selp.u32 %0, 1, 0, own; }" : "=r"(is_own));
  return is_own != 0;
}

HB_DEVICE void prefetch_to_l2(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

/// A barrier for one of `Groups` consumer groups. Its number is a constant, or the block would hold all 16.
template <int Groups>
HB_DEVICE void sync_group(int group) {
  if (Groups == 1 || group == Groups - 1) {
    asm volatile("bar.sync %0, %1;" ::"n"(Groups), "n"(kGroupThreads) : "memory");
  } else if constexpr (Groups > 1) {
    sync_group<Groups - 1>(group);
  }
}

/// Where consumers need most of the register file, the producer group hands its share over.
template <int Registers>
HB_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
HB_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

HB_DEVICE void wait_for_phase(Shared barrier, std::uint32_t phase) {
#if __CUDA_ARCH__ >= 900
#define HB_POLL "mbarrier.try_wait.parity.shared.b64"
#else
#define HB_POLL "mbarrier.test_wait.parity.shared.b64"
#endif
  asm volatile("{ .reg .pred done;\n again:\n " HB_POLL
               " done, [%0], %1;\n @!done bra again; }" ::"r"(barrier),
               "r"(phase)
               : "memory");
#undef HB_POLL
}

/// One thread's place in the ring. Stages lie from `shared_base()` on, and the barriers at `BarrierOffset`.
template <bool Hopper, int Stages, int StageBytes, int BarrierOffset>
class Ring {
 public:
  static constexpr int kStages = Stages;
  static constexpr int kBarrierBytes = 2 * 8 * Stages;

  /// One thread calls it, ahead of a block-wide barrier.
  HB_DEVICE static void initialize(int producer_threads, int consumer_warps) {
    for (int stage = 0; stage < Stages; ++stage) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(full(stage)), "r"(producer_threads) : "memory");
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(empty(stage)), "r"(consumer_warps) : "memory");
    }
    if constexpr (Hopper) fence_async_proxy();
  }

  /// Producer: waits for the next stage to be free.
  HB_DEVICE Shared acquire() const {
    wait_for_phase(empty(stage_), phase_ ^ 1U);
    return shared_base() + stage_ * StageBytes;
  }

  /// Producer, on Hopper: a thread announces the bytes of its bulk copies, and then makes them.
  HB_DEVICE void expect(int bytes) const {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(full(stage_)), "r"(bytes)
                 : "memory");
  }

  HB_DEVICE void copy_bulk(Shared to, const void* from, int bytes, bool is_last_use) const {
    cuda::copy_bulk(to, from, bytes, full(stage_), is_last_use);
  }

  /// Producer: the stage is full once every producer thread's copies have landed.
  HB_DEVICE void publish() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full(stage_)) : "memory");
    advance();
  }

  /// Producer: a thread must outlive its copies.
  HB_DEVICE static void drain() { asm volatile("cp.async.wait_all;" ::: "memory"); }

  /// Consumer: waits for the next stage to be full.
  HB_DEVICE Shared take() {
    wait_for_phase(full(stage_), phase_);
    const Shared address = shared_base() + stage_ * StageBytes;
    advance();
    return address;
  }

  /// Consumer: this warp has finished with the stage that it took `age` takes ago (1 for the latest).
  HB_DEVICE void release(int age = 1) const {
    const int stage = stage_ >= age ? stage_ - age : stage_ - age + Stages;
    __syncwarp();
    if (lane_index() == 0) {
      asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(empty(stage))
                   : "memory");
    }
  }

  HB_DEVICE void advance() {
    if (++stage_ < Stages) return;
    stage_ = 0;
    phase_ ^= 1U;
  }

 private:
  HB_DEVICE static Shared full(int stage) { return shared_base() + BarrierOffset + 8 * stage; }
  HB_DEVICE static Shared empty(int stage) { return full(Stages + stage); }

  int stage_ = 0;
  std::uint32_t phase_ = 0;
};

}  // namespace halfbyte::cuda
