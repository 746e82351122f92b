#include "checkpoint/adapter_record.h"

#include "checkpoint/fingerprint.h"
#include "checkpoint/recipe_file.h"
#include "checkpoint/rounding_file.h"
#include "core/checksum.h"
#include "model/adapters.h"
#include "model/config_fields.h"

namespace halfbyte {
namespace {

/// It stays the same if the file is only laid out anew.
std::string fingerprint_of_config(const std::filesystem::path& folder) {
  Json config = read_json_object(folder / "config.json");
  for (const char* label : {"transformers_version", "_name_or_path"}) config.erase(label);
  const std::string text = config.dump();
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(text)));
  return checksum.text();
}

}  // namespace

BaseModel BaseModel::in_folder(const std::filesystem::path& folder) {
  const std::filesystem::path path = std::filesystem::weakly_canonical(std::filesystem::absolute(folder));
  BaseModel base{path.string(), "", fingerprint_of_weights(folder), fingerprint_of_config(folder)};
  // The cache has a model's files in models--OWNER--NAME/snapshots/COMMIT.
  constexpr std::string_view kPrefix = "models--";
  const std::string repository = path.parent_path().parent_path().filename().string();
  if (path.parent_path().filename() == "snapshots" && repository.starts_with(kPrefix)) {
    base.name = repository.substr(kPrefix.size());
    if (const std::size_t at = base.name.find("--"); at != std::string::npos) base.name.replace(at, 2, "/");
    base.revision = path.filename().string();
  }
  return base;
}

BaseModel BaseModel::random(std::uint64_t seed) { return {.fingerprint = concat("random, seed ", seed)}; }

std::string fingerprint_of(const RoundingSource* rounding) {
  const auto* file = dynamic_cast<const RoundingFile*>(rounding);
  return file != nullptr ? file->fingerprint() : "";
}

AdapterRecord AdapterRecord::of(const Model& model) {
  AdapterRecord record;
  if (model.config.base) record.base = *model.config.base;
  if (model.is_calibrated()) record.rounding = fingerprint_of(model.config.rounding.get());
  for (const Adapter& adapter : model.parameters.adapters)
    record.modules.push_back(
        {model.parameters[adapter.weight].name, adapter.part, adapter.rank, adapter.alpha});
  return record;
}

std::optional<AdapterRecord> AdapterRecord::read(const std::filesystem::path& folder) {
  const Json stored = read_adapter_section(folder);
  if (stored.is_null()) return std::nullopt;
  const ConfigFields fields =
      ConfigFields({{"adapter", stored}}, (folder / kRecipeFile).string()).section("adapter");
  const ConfigFields base = fields.section("base");
  AdapterRecord record{
      {base.text("name"), base.text("revision"), base.text("fingerprint"), base.text("config", "")},
      fields.text("rounding"),
      fields.text("factors")};
  if (!fields.at("modules").is_array() || fields.at("modules").empty())
    fields.reject("modules", "expected a list of them");
  for (const Json& entry : fields.at("modules")) {
    const ConfigFields module(entry, fields.origin());
    record.modules.push_back({module.text("weight"), module.integer("part", AdapterSpec::kEveryPart, 1 << 10),
                              module.integer("rank", 1, kMostRank), module.positive("alpha")});
  }
  return record;
}

void AdapterRecord::write(const std::filesystem::path& folder, const Recipe& recipe) const {
  Json listed = Json::array();
  for (const auto& [weight, part, rank, alpha] : modules)
    listed.push_back({{"weight", weight}, {"part", part}, {"rank", rank}, {"alpha", alpha}});
  write_recipe_file(folder, recipe,
                    {{"base",
                      {{"name", base.name},
                       {"revision", base.revision},
                       {"fingerprint", base.fingerprint},
                       {"config", base.config}}},
                     {"rounding", rounding},
                     {"factors", factors},
                     {"modules", listed}});
}

}  // namespace halfbyte
