#pragma once

// For kernels that follow a sequence from row to row.

#include "backend/cuda/attention/schedule.h"
#include "backend/cuda/device/basics.cuh"

namespace halfbyte::cuda {

/// The index of the span that holds `row`.
HB_DEVICE int span_at(const Directory& directory, int row) {
  int low = 0;
  for (int high = directory.span_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (directory.spans[middle].first_row <= row ? low : high) = middle;
  }
  return low;
}

/// The index after those of a span and of its children.
HB_DEVICE int end_of_family(const Directory& directory, int index) {
  const int first_row = directory.spans[index].first_row;
  int end = index + 1;
  while (end < directory.span_count && directory.spans[end].parent_row == first_row) ++end;
  return end;
}

}  // namespace halfbyte::cuda
