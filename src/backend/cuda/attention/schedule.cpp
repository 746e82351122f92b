#include "backend/cuda/attention/schedule.h"

#include <algorithm>
#include <cstring>
#include <functional>

namespace halfbyte::cuda {
namespace {

constexpr int kSegmentPages = kSegment / kPageTokens;
/// Backward cuts the queries of a long family into runs, so that its prompt's keys do not hold up the rest.
constexpr int kMostQueriesInRun = 8192;
constexpr int kMostRuns = 8;

/// A token and its drafts, or any other few rows within one segment.
bool decodes(const Span& span) {
  constexpr int kMostRows = 16;
  return span.page_table >= 0 && span.rows <= kMostRows && span.start % kSegment + span.rows <= kSegment;
}

/// How many whole segments two neighbouring decode rows read from the same pages.
int shared_segments(const Batch& batch, const Span& a, const Span& b) {
  if (!decodes(a) || !decodes(b)) return 0;
  const auto first = batch.pages.begin() + a.page_table;
  const int pages = (std::min(a.start, b.start) + 1) / kSegment * kSegmentPages;
  return static_cast<int>(std::mismatch(first, first + pages, batch.pages.begin() + b.page_table).first -
                          first) /
         kSegmentPages;
}

}  // namespace

template <typename T>
std::size_t Stager::append(const std::vector<T>& values) {
  const std::size_t offset = round_up(image_.size(), 16);
  image_.resize(offset + values.size() * sizeof(T));
  if (!values.empty()) std::memcpy(image_.data() + offset, values.data(), values.size() * sizeof(T));
  return offset;
}

std::span<const std::byte> Stager::prepare(const Batch& batch, const AttentionShape& shape, bool hopper) {
  shape_ = shape;
  head_rows_ = std::ssize(batch.head_rows);
  spans_ = batch.spans;
  positions_.clear();
  slots_.clear();
  first_segment_.assign(1, 0);
  for (const Span& span : batch.spans) {
    for (int position = span.start; position < span.start + span.rows; ++position) {
      positions_.push_back(position);
      slots_.push_back(slot_of(span, batch.pages.data(), position));
      first_segment_.push_back(first_segment_.back() + (decodes(span) ? position / kSegment + 1 : 0));
    }
  }
  plan_decode(batch);
  plan_prefill(batch, sequence_groups(hopper, shape.head_dim) * kGroupRows);
  plan_keys(batch, sequence_groups(hopper, shape.head_dim) * kGroupRows);

  // What a graph's kernels take as arguments comes first, at offsets that the number of rows decides.
  image_.resize(sizeof(Directory));
  offsets_ = {append(batch.tokens),   append(positions_),  append(slots_),  append(batch.head_rows),
              append(first_segment_), append(batch.pages), append(decode_), append(prefill_),
              append(keys_),          append(key_sums_),   append(spans_)};
  return image_;
}

/// A segment that neighbouring rows share, as a group's samples share their prompt, is read once for them
/// all.
void Stager::plan_decode(const Batch& batch) {
  const int group = shape_.heads / shape_.kv_heads;
  decode_.clear();
  std::vector<std::size_t> open;  // For each segment, the work that the previous row is in.
  for (std::size_t index = 0; index < batch.spans.size(); ++index) {
    const Span& span = batch.spans[index];
    if (!decodes(span)) continue;
    const int first_key = first_tile(span.start);
    const bool may_share = index > 0 && first_key == 0 && first_tile(batch.spans[index - 1].start) == 0;
    const int shared = !may_share ? 0 : shared_segments(batch, batch.spans[index - 1], span);
    const int queries = span.rows * group;
    open.resize(span.start / kSegment + 1);
    for (int segment = first_key / kSegment; segment < std::ssize(open); ++segment) {
      if (segment < shared && decode_[open[segment]].queries + queries <= kGroupRows) {
        decode_[open[segment]].queries += queries;
        continue;
      }
      for (int first = 0; first < queries; first += kGroupRows) {
        open[segment] = decode_.size();
        decode_.push_back({span, span.first_row * group + first, std::min(kGroupRows, queries - first),
                           std::max(segment * kSegment, first_key),
                           std::min((segment + 1) * kSegment, span.start + span.rows)});
      }
    }
  }
  // Whole segments first, so that the short ones even out the blocks' loads.
  std::ranges::stable_partition(
      decode_, [](const QueryWork& work) { return work.end_key - work.first_key > kSegment - kKeyTile; });
}

void Stager::plan_prefill(const Batch& batch, int at_once) {
  const int group = shape_.heads / shape_.kv_heads;
  prefill_.clear();
  for (const Span& span : batch.spans) {
    for (int first = 0; first < span.rows * group && !decodes(span); first += at_once) {
      const int queries = std::min(at_once, span.rows * group - first);
      prefill_.push_back({span, span.first_row * group + first, queries,
                          first_tile(span.start + first / group),
                          span.start + (first + queries - 1) / group + 1});
    }
  }
  std::ranges::stable_sort(prefill_, std::greater{},
                           [](const QueryWork& work) { return work.end_key - work.first_key; });
}

/// A packed row's keys are seen by the rows from it to the end of its span, or of its children if it has any,
/// unless a window ends first.
void Stager::plan_keys(const Batch& batch, int at_once) {
  const int group = shape_.heads / shape_.kv_heads;
  keys_.clear();
  key_sums_.clear();
  int parts = 0;
  for (auto span = batch.spans.begin(); span != batch.spans.end() && span->page_table < 0; ++span) {
    auto last = span;
    while (last + 1 != batch.spans.end() && last[1].parent_row == span->first_row) ++last;
    for (int first = 0; first < span->rows; first += at_once) {
      const int row = span->first_row + first;
      const int rows = std::min(at_once, span->rows - first);
      const int own_end = span->first_row + span->rows;
      const bool ends_within = shape_.window > 0 && row + rows + shape_.window <= own_end;
      const int end_query = (ends_within ? row + rows + shape_.window : last->first_row + last->rows) * group;
      const int seen_by = end_query - row * group;
      const int run = last == span ? seen_by : std::max(kMostQueriesInRun, ceil_div(seen_by, kMostRuns));
      const int runs = ceil_div(seen_by, run);
      if (runs > 1) key_sums_.push_back({row, rows, parts, runs});
      for (int query = row * group; query < end_query; query += run) {
        keys_.push_back({row, rows, query, std::min(query + run, end_query), runs > 1 ? parts++ : -1});
      }
    }
  }
  std::ranges::stable_sort(keys_, std::greater{},
                           [](const KeyWork& work) { return work.end_query - work.first_query; });
}

StagedBatch Stager::bind(void* device) {
  auto* base = static_cast<std::byte*>(device);
  const auto at = [&]<typename T>(std::size_t offset, const std::vector<T>& values) {
    return std::span(reinterpret_cast<const T*>(base + offset), values.size());
  };
  const auto column = [&](std::size_t offset, Index rows) {
    return dense(base + offset, DType::kI32, rows, 1);
  };
  const Directory directory{reinterpret_cast<const std::int32_t*>(base + offsets_.pages),
                            at(offsets_.decode, decode_).data(),
                            static_cast<std::int32_t>(decode_.size()),
                            decode_.empty() ? 0 : std::ranges::max(decode_, {}, &QueryWork::queries).queries,
                            at(offsets_.spans, spans_).data(),
                            static_cast<std::int32_t>(spans_.size())};
  std::memcpy(image_.data(), &directory, sizeof directory);
  schedule_ = {.directory = static_cast<const Directory*>(device),
               .first_segment = at(offsets_.first_segment, first_segment_).data(),
               .segments = first_segment_.back(),
               .prefill = at(offsets_.prefill, prefill_),
               .keys = at(offsets_.keys, keys_),
               .key_sums = at(offsets_.key_sums, key_sums_),
               .key_parts = key_sums_.empty() ? 0 : key_sums_.back().first_part + key_sums_.back().parts,
               .spans = spans_};
  const Index rows = std::ssize(positions_);
  return {shape_,
          column(offsets_.tokens, rows),
          column(offsets_.positions, rows),
          column(offsets_.slots, rows),
          column(offsets_.head_rows, head_rows_),
          &schedule_};
}

}  // namespace halfbyte::cuda
