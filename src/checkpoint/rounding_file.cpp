#include "checkpoint/rounding_file.h"

#include <algorithm>

#include "core/check.h"

namespace halfbyte {
namespace {

class DamagedRounding final : public RoundingSource {
 public:
  explicit DamagedRounding(std::string fault) : fault_(std::move(fault)) {}

  bool has(const Parameter& /*parameter*/) const override { fail(); }
  void read(Backend& /*backend*/, const Parameter& /*parameter*/, Index /*first*/,
            const Rounding& /*out*/) const override {
    fail();
  }
  void save(const std::filesystem::path& /*folder*/) const override { fail(); }

 private:
  [[noreturn]] void fail() const { refuse(fault_, ". A --recipe without calibration does not need it"); }

  std::string fault_;
};

}  // namespace

std::shared_ptr<const RoundingSource> rounding_of_model(const std::filesystem::path& folder) {
  try {
    return RoundingFile::in_folder(folder);
  } catch (const InputError& error) {
    return std::make_shared<DamagedRounding>(error.what());
  }
}

std::vector<TensorInfo> rounding_tensors(const Parameter& parameter) {
  const Index rows = parameter.experts * parameter.rows;
  return {{parameter.name + ".offsets", "I8", {rows, parameter.cols}},
          {parameter.name + ".scales", "F8_E4M3", {rows, parameter.cols / nvfp4::kBlock}},
          {parameter.name + ".amax", "F32", {parameter.experts}}};
}

std::shared_ptr<const RoundingFile> RoundingFile::in_folder(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kRoundingFile;
  return std::filesystem::exists(path) ? std::make_shared<RoundingFile>(path) : nullptr;
}

bool RoundingFile::has(const Parameter& parameter) const {
  return std::ranges::all_of(rounding_tensors(parameter), [&](const TensorInfo& wanted) {
    const auto found = file_.tensors().find(wanted.name);
    return found != file_.tensors().end() && found->second.dtype == wanted.dtype &&
           found->second.shape == wanted.shape;
  });
}

void RoundingFile::read(Backend& backend, const Parameter& parameter, Index first,
                        const Rounding& out) const {
  constexpr std::uint8_t kE4m3Nan = 0x7F;
  require(has(parameter), file_.path().string(), " has no rounding for ", parameter.name,
          "; it is another model's or recipe's");
  const std::vector<TensorInfo> tensors = rounding_tensors(parameter);
  const Index row = first * parameter.rows;
  const auto scales = file_.at(tensors[1].name).read<std::uint8_t>(row * out.scales.cols, out.scales.size());
  const auto amax = file_.at(tensors[2].name).read<float>(first, out.amax.size());
  require(std::ranges::max(scales) < kE4m3Nan &&
              std::ranges::all_of(amax, [](float value) { return value >= 0 && value <= kFloatMax; }),
          file_.path().string(), " is damaged: ", parameter.name, " has a scale that is NaN or negative");
  upload<std::uint8_t>(backend, out.scales.data, scales);
  upload<float>(backend, out.amax.data, amax);
  for (Index done = 0; done < out.offsets.size(); done += kPieceBytes) {
    upload<std::byte>(
        backend, out.offsets.row<std::byte>() + done,
        file_.at(tensors[0].name)
            .read<std::byte>(row * parameter.cols + done, std::min(kPieceBytes, out.offsets.size() - done)));
  }
}

void RoundingFile::save(const std::filesystem::path& folder) const {
  std::vector<TensorInfo> tensors;
  for (const auto& [name, tensor] : file_.tensors()) tensors.push_back(tensor);
  SafetensorsWriter writer(folder / kRoundingFile, tensors);
  for (const auto& [name, tensor] : file_.tensors()) {
    tensor.read_pieces([&](Index /*first*/, std::span<const std::byte> piece) { writer.append(piece); });
  }
  writer.commit();
}

}  // namespace halfbyte
