#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>

#include "core/check.h"
#include "core/json.h"

namespace halfbyte {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr std::size_t kLengthBytes = 8;
constexpr std::size_t kMaxRank = 8;

/// 0 for a type that we do not know.
Index element_bytes(const std::string& dtype) {
  static const std::map<std::string, Index> sizes = {
      {"BOOL", 1}, {"U8", 1},   {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1},
      {"F16", 2},  {"BF16", 2}, {"I16", 2}, {"U16", 2},     {"F32", 4},     {"I32", 4},
      {"U32", 4},  {"F64", 8},  {"I64", 8}, {"U64", 8}};
  const auto found = sizes.find(dtype);
  return found == sizes.end() ? 0 : found->second;
}

float half_to_float(std::uint16_t bits) {
  const std::uint32_t size = bits & 0x7FFFU;
  const std::uint32_t value =
      size >= 0x7C00U ? (size << 13) | 0x7F800000U : to_bits(from_bits(size << 13) * 0x1p112F);
  return from_bits(value | (bits & 0x8000U) << 16);
}

template <typename Stored, typename Widen>
void widen(const StoredTensor& tensor, Index first, std::span<float> out, Widen to_float) {
  constexpr Index kAtOnce = Index{1} << 16;  // Few enough to stay in the processor's cache.
  std::vector<Stored> buffer(std::min(kAtOnce, std::ssize(out)));
  for (Index done = 0; done < std::ssize(out); done += kAtOnce) {
    const std::span<Stored> piece = std::span(buffer).first(std::min(kAtOnce, std::ssize(out) - done));
    tensor.read_bytes((first + done) * Index{sizeof(Stored)}, std::as_writable_bytes(piece));
    std::ranges::transform(piece, out.begin() + done, to_float);
  }
}

std::vector<Index> read_sizes(const Json& entry, const char* key, const std::string& where) {
  const auto list = entry.find(key);
  require(list != entry.end() && list->is_array() && list->size() <= kMaxRank, where, " has no valid \"", key,
          "\"");
  std::vector<Index> sizes;
  for (const Json& size : *list) {
    require(size.is_number_unsigned() && size.get<Index>() >= 0, where, " has ", show(size), " in \"", key,
            "\"");
    sizes.push_back(size.get<Index>());
  }
  return sizes;
}

StoredTensor read_entry(const std::string& name, const Json& entry, const InputFile& file, Index body_start) {
  const std::string where = concat(file.path().string(), ": tensor ", show(name));
  require(entry.is_object() && entry.contains("dtype") && entry["dtype"].is_string(), where,
          " has no \"dtype\"");
  StoredTensor tensor{{name, entry["dtype"], read_sizes(entry, "shape", where)}, &file};
  Index bytes = element_bytes(tensor.dtype);
  require(bytes > 0, where, " has the unsupported type ", show(entry["dtype"]));
  for (const Index size : tensor.shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) refuse(where, " has an impossible shape");
  }
  const std::vector<Index> range = read_sizes(entry, "data_offsets", where);
  require(range.size() == 2 && range[1] - range[0] == bytes, where, " has offsets that do not fit its shape ",
          show_shape(tensor.shape));
  require(range[1] <= static_cast<Index>(file.size()) - body_start, where,
          " ends past the end of the file; download or copy it again");
  tensor.offset = body_start + range[0];
  return tensor;
}

void refuse_overlaps(const std::map<std::string, StoredTensor>& tensors, const std::string& origin) {
  std::vector<const StoredTensor*> ordered;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.bytes() > 0) ordered.push_back(&tensor);
  }
  std::ranges::sort(ordered, {}, &StoredTensor::offset);
  const auto pair = std::ranges::adjacent_find(ordered, [](const StoredTensor* a, const StoredTensor* b) {
    return a->offset + a->bytes() > b->offset;
  });
  if (pair != ordered.end()) {
    refuse(origin, ": tensors ", show(pair[0]->name), " and ", show(pair[1]->name),
           " overlap; download or copy it again");
  }
}

}  // namespace

Index TensorInfo::elements() const {
  Index count = 1;
  for (const Index size : shape) count *= size;
  return count;
}

Index TensorInfo::bytes() const { return elements() * element_bytes(dtype); }

void transpose_values(std::span<const std::byte> from, Index rows, Index cols, std::span<std::byte> to) {
  constexpr Index kBand = 32;  // Rows whose cache lines stay at hand.
  const Index size = std::ssize(from) / (rows * cols);
  for (Index first = 0; first < rows; first += kBand) {
    for (Index col = 0; col < cols; ++col) {
      for (Index row = first; row < std::min(first + kBand, rows); ++row)
        std::copy_n(&from[(row * cols + col) * size], size, &to[(col * rows + row) * size]);
    }
  }
}

std::string show_shape(const std::vector<Index>& shape) { return Json(shape).dump(); }

void StoredTensor::read_bytes(Index first, std::span<std::byte> out) const {
  ensure(first >= 0 && first + std::ssize(out) <= bytes(), "read past the end of tensor ", name);
  file->read(offset + first, out);
}

void StoredTensor::read_pieces(const std::function<void(Index, std::span<const std::byte>)>& visit) const {
  std::vector<std::byte> buffer(std::min(kPieceBytes, bytes()));
  for (Index first = 0; first < bytes(); first += kPieceBytes) {
    const std::span<std::byte> piece = std::span(buffer).first(std::min(kPieceBytes, bytes() - first));
    read_bytes(first, piece);
    visit(first, piece);
  }
}

void StoredTensor::read_floats(Index first, std::span<float> out) const {
  if (dtype == "BF16") {
    widen<std::uint16_t>(*this, first, out, [](std::uint16_t bits) { return bf16_to_float(bits); });
  } else if (dtype == "F16") {
    widen<std::uint16_t>(*this, first, out, half_to_float);
  } else if (dtype == "F32") {
    read_bytes(first * Index{sizeof(float)}, std::as_writable_bytes(out));
  } else if (dtype == "F64") {
    widen<double>(*this, first, out, [](double value) { return static_cast<float>(value); });
  } else {
    refuse("tensor \"", name, "\" has type ", dtype, "; use a checkpoint in BF16, F16 or F32");
  }
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : file_(path) {
  const std::string origin = path.string();
  constexpr std::string_view kPointer = "version https://git-lfs";
  require(file_.text(0, std::min(file_.size(), kPointer.size())) != kPointer, origin,
          ": this is a Git LFS pointer, not the weights; run `git lfs pull`");
  std::uint64_t length = 0;
  if (file_.size() >= kLengthBytes) file_.read(0, std::as_writable_bytes(std::span(&length, 1)));
  require(length > 0 && length <= file_.size() - kLengthBytes, origin,
          ": not a safetensors file, or cut short; download or copy it again");
  require(length <= kMaxJsonBytes, origin, ": its header of ", length, " bytes is over the limit of ",
          kMaxJsonBytes);
  const Json header = parse_json_object(file_.text(kLengthBytes, length), origin + " (its header)");
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") {
      tensors_.emplace(name, read_entry(name, entry, file_, static_cast<Index>(kLengthBytes + length)));
    } else if (entry.is_object()) {
      for (const auto& [key, value] : entry.items()) {
        if (value.is_string()) metadata_.emplace(key, value);
      }
    }
  }
  refuse_overlaps(tensors_, origin);
}

const StoredTensor& SafetensorsFile::at(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) refuse(path().string(), ": tensor \"", name, "\" is missing");
  return found->second;
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, std::span<const TensorInfo> tensors)
    : file_(path) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};  // transformers 4 insists on this entry.
  for (const TensorInfo& tensor : tensors) {
    const Index end = remaining_ + tensor.bytes();
    header[tensor.name] = {
        {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {remaining_, end}}};
    remaining_ = end;
  }
  std::string text = header.dump();
  text.resize(round_up(text.size(), kLengthBytes), ' ');
  const std::uint64_t length = text.size();
  file_.write(std::as_bytes(std::span(&length, 1)));
  file_.write(std::as_bytes(std::span(text)));
}

void SafetensorsWriter::append(std::span<const std::byte> bytes) {
  remaining_ -= std::ssize(bytes);
  file_.write(bytes);
}

void SafetensorsWriter::commit() {
  ensure(remaining_ == 0, "a safetensors file's contents are ", remaining_, " bytes short of its header");
  file_.commit();
}

}  // namespace halfbyte
