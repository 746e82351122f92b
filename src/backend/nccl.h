#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>

#include "backend/collective.h"

namespace halfbyte {

/// Where the ranks meet: NCCL's `ncclUniqueId`.
using NcclId = std::array<char, 128>;

struct NcclOptions {
  std::string library;  ///< A path or a name for `dlopen`, as is the next.
  std::string driver = "libcuda.so.1";
  /// NCCL does not notice every cut link. A collective also waits for the slowest rank to reach it.
  double most_seconds = 1800;
};

/// Joins the other ranks over NCCL, on this process's first GPU. `agree` must replace its argument with rank
/// 0's.
std::unique_ptr<Collective> open_nccl(const NcclOptions& options, Rank rank,
                                      const std::function<void(NcclId&)>& agree);

}  // namespace halfbyte
