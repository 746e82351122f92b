#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/adapter_folder.h"
#include "checkpoint/rounding_file.h"
#include "core/check.h"
#include "engine/engine.h"

namespace halfbyte {

/// Replaces an engine's weights between its steps. They are read into a spare set a parameter at a time, so
/// that sampling goes on meanwhile, and a folder that turns out to be damaged changes nothing.
class WeightUpdate {
 public:
  explicit WeightUpdate(Engine& engine)
      : engine_(engine), spare_(engine.backend(), engine.model(), engine.weights()) {}

  /// Checks the folder's names and shapes against the engine's model.
  void start(const std::filesystem::path& folder, Version version) {
    source_ = engine_.model().has_adapters() ? open_adapter(folder) : open_whole_model(folder);
    spare_.set_version(version);
    next_ = 0;
  }

  bool is_running() const { return source_ != nullptr; }

  /// Reads one parameter, and after the last switches over. If it throws, the update is dropped.
  void step() {
    std::unique_ptr<WeightSource> source = std::move(source_);
    spare_.load(*source, spare_.held()[next_++], rounding_.get());
    if (next_ < spare_.held().size()) {
      source_ = std::move(source);
    } else {
      engine_.replace_weights(spare_);
    }
  }

 private:
  /// If the engine's model is calibrated, the folder's own rounding applies, or else the engine's.
  std::unique_ptr<WeightSource> open_whole_model(const std::filesystem::path& folder) {
    const Model& model = engine_.model();
    require(!AdapterFolder::is_in(folder),
            "this folder holds an adapter, and the server has a whole model; start it with an adapter as "
            "--model, or with --set lora.rank=RANK");
    rounding_ = rounding_of_model(folder);
    require(!rounding_ || model.is_calibrated() || model.precision.recipe().format != Format::kNvfp4,
            "these weights were trained under a calibrated rounding, and the server rounds plainly; start it "
            "from one of that run's checkpoints");
    return Origin{model.config, folder}.open(model);
  }

  std::unique_ptr<WeightSource> open_adapter(const std::filesystem::path& folder) const {
    const AdapterFolder adapter(folder);
    adapter.check_same(engine_.model());
    return adapter.open(engine_.model());
  }

  Engine& engine_;
  Weights spare_;
  std::unique_ptr<WeightSource> source_;
  std::shared_ptr<const RoundingSource> rounding_;
  std::size_t next_ = 0;
};

}  // namespace halfbyte
