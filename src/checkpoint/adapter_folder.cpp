#include "checkpoint/adapter_folder.h"

#include <algorithm>

#include "checkpoint/fingerprint.h"
#include "checkpoint/peft.h"
#include "checkpoint/recipe_file.h"
#include "checkpoint/rounding_file.h"
#include "checkpoint/run_state.h"

namespace halfbyte {
namespace {

std::string describe_base(const BaseModel& base) {
  if (base.name.empty()) return concat("weights that were ", base.fingerprint);
  return base.revision.empty() ? base.name : concat(base.name, "@", base.revision);
}

}  // namespace

bool AdapterFolder::is_in(const std::filesystem::path& folder) {
  const auto has = [&](const char* name) { return std::filesystem::exists(folder / name); };
  if (has("config.json") && (has(kWeightsFile) || has(kIndexFile))) return false;
  return has(kPeftConfigFile) || (has(kStateManifest) && !read_adapter_section(folder).is_null());
}

AdapterFolder::AdapterFolder(std::filesystem::path folder)
    : folder_(std::move(folder)), record_(AdapterRecord::read(folder_)) {
  require(is_checkpoint() || std::filesystem::exists(folder_ / kPeftConfigFile), folder_.string(),
          " holds no adapter: it has no ", kPeftConfigFile, ", and is no checkpoint of a run with --lora");
}

bool AdapterFolder::is_checkpoint() const { return record_ && SavedState::is_in(folder_); }

BaseModel AdapterFolder::base() const {
  if (record_ && is_checkpoint()) return record_->base;
  // PEFT's config is the one that people edit when a base has moved.
  const BaseModel named = read_peft_base(folder_);
  return record_ && named.name == record_->base.name ? record_->base : named;
}

bool AdapterFolder::check_base(const Model& model) const {
  const BaseModel& now = *model.config.base;
  if (!record_ || record_->base.fingerprint == now.fingerprint) return true;
  const std::string trained_on = describe_base(record_->base);
  require(now.name != record_->base.name, folder_.string(), " was trained on ", trained_on,
          ", and the base's weights have changed since; restore them, or give a copy of them as --model "
          "with --set lora.adapter=",
          folder_.string());
  require(!model.is_calibrated() || record_->rounding.empty() ||
              record_->rounding != fingerprint_of(model.config.rounding.get()),
          folder_.string(), " has a rounding that was calibrated for ", trained_on, ", and ",
          describe_base(now), " has other weights; use that base, or name a --recipe without calibration");
  return false;
}

bool AdapterFolder::has_same_config(const Model& model) const {
  return !record_ || record_->base.config.empty() || record_->base.config == model.config.base->config;
}

void AdapterFolder::check_same(const Model& model) const {
  require(model.has_adapters(), folder_.string(),
          " holds an adapter, and this model has none; set lora.rank");
  const std::vector<AdapterSpec> own = specs(model.config);
  const auto is_alike = [](const AdapterSpec& a, const AdapterSpec& b) { return a == b; };
  require(std::ranges::is_permutation(own, model.parameters.adapters, is_alike), folder_.string(),
          " holds an adapter of rank ", own.front().rank, " and alpha ", own.front().alpha, " in ",
          own.size(), " places, and this model's has rank ", model.parameters.adapters.front().rank,
          " and alpha ", model.parameters.adapters.front().alpha, " in ", model.parameters.adapters.size(),
          "; the ranks, alphas and targets must be the same");
  if (!record_) return;
  const AdapterRecord now = AdapterRecord::of(model);
  require(record_->base.fingerprint == now.base.fingerprint, folder_.string(), " was trained on ",
          describe_base(record_->base), ", and the base's weights are others now; restore them");
  require(record_->rounding == now.rounding, folder_.string(),
          " was trained on another rounding of the base than this recipe's; use the recipe that it records");
}

std::shared_ptr<const RoundingSource> AdapterFolder::rounding(const ModelConfig& base,
                                                              const Recipe& recipe) const {
  if (!record_ || record_->rounding.empty() || !Model(base, recipe).is_calibrated()) return nullptr;
  if (fingerprint_of(base.rounding.get()) == record_->rounding) return base.rounding;
  // From model/ it is one folder up, and from a checkpoint two. checkpoints/ may be a link to another disk.
  for (std::filesystem::path place :
       {std::filesystem::absolute(folder_ / "").lexically_normal().parent_path(),
        std::filesystem::weakly_canonical(folder_)}) {
    for (int level = 0; level < 3; ++level, place = place.parent_path()) {
      const std::shared_ptr<const RoundingFile> found = RoundingFile::in_folder(place);
      if (found && found->fingerprint() == record_->rounding) return found;
    }
  }
  refuse(
      folder_.string(), " was trained on a calibrated base, and its ", kRoundingFile,
      " is neither there nor in the run's folder above it; copy that file in. Calibrating again would give "
      "another policy, as does --recipe nvfp4, which needs no such file");
}

std::vector<AdapterSpec> AdapterFolder::recorded_specs(const ModelConfig& base) const {
  std::vector<AdapterSpec> specs;
  if (!record_) return specs;
  const ParameterTable table(base);
  for (const AdapterRecord::Module& module : record_->modules) {
    const auto weight = std::ranges::find(table.all, module.weight, &Parameter::name);
    require(weight != table.all.end() && weight->is_linear() && module.part < std::ssize(weight->parts),
            folder_.string(), " has an adapter for ", show(module.weight),
            ", which this model lacks; it was trained on another base");
    const auto id = static_cast<ParameterId>(weight - table.all.begin());
    const auto overlaps = [&](const AdapterSpec& other) {
      return other.weight == id && (other.part == module.part || std::min(other.part, module.part) < 0);
    };
    require(std::ranges::none_of(specs, overlaps), (folder_ / kRecipeFile).string(), " is damaged: it lists ",
            show(module.weight), " twice");
    specs.push_back({id, module.part, module.rank, module.alpha});
  }
  return specs;
}

std::vector<AdapterSpec> AdapterFolder::specs(const ModelConfig& base) const {
  if (is_checkpoint()) return recorded_specs(base);
  const PeftAdapter peft(folder_, base);
  // PEFT's files have one rank, and cannot say that two modules share a factor. The record can, unless the
  // files have been changed since.
  if (!record_ || record_->factors != peft.fingerprint()) return peft.specs();
  return recorded_specs(base);
}

std::unique_ptr<WeightSource> AdapterFolder::open(const Model& model) const {
  if (is_checkpoint()) return std::make_unique<SavedState>(folder_);
  return std::make_unique<PeftWeights>(folder_, model);
}

}  // namespace halfbyte
