#include "backend/cpu/kernels/ops.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

template <typename Op>
constexpr Kernel<Op>* kernel_for() noexcept {
  if constexpr (requires(Workers& workers, const Op& op) { run_scalar(workers, op); }) {
    return run_scalar;
  } else {
    return run;
  }
}

}  // namespace

#define HB_ENTRY(Op) kernel_for<Op>(),
constinit const Kernels kKernels{HB_FOR_EACH_OP(HB_ENTRY)};
#undef HB_ENTRY

}  // namespace halfbyte::cpu::HB_FAMILY
