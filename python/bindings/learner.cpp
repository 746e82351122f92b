#include "engine/learner.h"

#include "bindings.h"

namespace halfbyte::python {
namespace {

/// A learner that is used under the lock of its engine, which it keeps alive.
class SharedLearner {
 public:
  explicit SharedLearner(const std::shared_ptr<SharedEngine>& engine)
      : engine_(engine),
        learner_(engine->use([](Engine& held) { return std::make_unique<EngineLearner>(held); })) {}

  template <typename Work>
  auto use(Work&& work) {
    return engine_->run([&] { return work(*learner_); });
  }

 private:
  std::shared_ptr<SharedEngine> engine_;
  std::unique_ptr<EngineLearner> learner_;
};

template <typename... Arguments>
auto of_learner(auto method) {
  return [method](SharedLearner& self, Arguments... arguments) {
    return self.use([&](EngineLearner& learner) { return (learner.*method)(arguments...); });
  };
}

using TokenWeights = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

/// It is one piece of work, so Ctrl-C cannot leave half a gradient.
auto add_gradient(SharedLearner& self, const std::vector<Tokens>& prompts,
                  const std::vector<Tokens>& completions, const std::vector<TokenWeights>& arrays,
                  double temperature) {
  std::vector<std::vector<float>> weights;
  for (const TokenWeights& array : arrays) weights.emplace_back(array.data(), array.data() + array.size());
  auto rows = self.use(
      [&](EngineLearner& learner) { return learner.backward(prompts, completions, weights, temperature); });
  std::vector<decltype(to_array<float>({}))> log_probs;
  for (std::vector<float>& row : rows) log_probs.push_back(to_array(std::move(row)));
  return log_probs;
}

}  // namespace

void bind_learner(nb::module_& module) {
  using Folder = const std::filesystem::path&;
  nb::class_<SharedLearner>(module, "Learner", "src/engine/learner.h describes the methods.")
      .def(nb::init<std::shared_ptr<SharedEngine>>(), "engine"_a)
      .def("backward", &add_gradient, "prompts"_a, "completions"_a, "weights"_a, "temperature"_a)
      .def("step", of_learner<double>(&EngineLearner::step), "learning_rate"_a)
      .def_prop_ro("has_gradient", of_learner(&EngineLearner::has_gradient))
      .def_prop_ro("steps", of_learner(&EngineLearner::steps))
      .def_prop_ro("learning_rate", of_learner(&EngineLearner::learning_rate))
      .def_prop_ro("seed", of_learner(&EngineLearner::seed))
      .def("advance_seed", of_learner(&EngineLearner::advance_seed))
      .def("save", of_learner<Folder, bool>(&EngineLearner::save), "folder"_a, "with_optimizer"_a)
      .def("reopen", of_learner<Folder>(&EngineLearner::reopen), "folder"_a);
  module.def("saved_learner_settings", [](Folder folder) {
    const std::filesystem::path state = folder / kOptimizerFolder;
    const bool is_saved = std::filesystem::exists(state / kStateManifest);
    return (is_saved ? read_progress(state) : Json::object()).value("settings", Json::object()).dump();
  });
}

}  // namespace halfbyte::python
