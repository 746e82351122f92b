#include "bindings.h"
#include "engine/learner.h"
#include "rl/statistics.h"
#include "settings/checks.h"

namespace halfbyte::python {
namespace {

using Batch = const std::vector<Tokens>&;

/// How long `generate` holds the engine before signals and other threads get a turn.
constexpr double kSliceSeconds = 0.05;

std::shared_ptr<SharedEngine> open_engine(const std::filesystem::path& folder, const Settings& settings,
                                          bool training, std::optional<std::int64_t> random_seed,
                                          const BackendOptions& options, int longest_prompt,
                                          const OwnRounding& rounding, RandomRoutes routes) {
  const nb::gil_scoped_release release;
  Origin origin = origin_of(folder, random_seed, rounding);
  origin.routes = routes;
  return std::make_shared<SharedEngine>(origin, settings, training ? Purpose::kTraining : Purpose::kInference,
                                        options, longest_prompt);
}

/// Requests of different threads share the sampler's batch.
std::vector<Rollout> generate(SharedEngine& shared, Batch prompts, const SamplingSettings& sampling,
                              std::int64_t seed) {
  const auto ids = shared.use([&](Engine& engine) { return engine.submit(prompts, sampling, seed); });
  std::vector<Rollout> rollouts;
  const auto run_slice = [&](Engine& engine) {
    for (const Stopwatch watch; rollouts.size() < ids.size() && watch.seconds() < kSliceSeconds;) {
      if (std::optional<Rollout> rollout = engine.sampler().take(ids[rollouts.size()])) {
        rollouts.push_back(std::move(*rollout));
      } else {
        engine.sampler().step();
      }
    }
  };
  try {
    while (rollouts.size() < ids.size()) {
      check_signals();
      shared.use(run_slice);
    }
  } catch (...) {
    shared.use([&](Engine& engine) {
      for (const SampleId id : ids) engine.sampler().cancel(id);
    });
    throw;
  }
  return rollouts;
}

auto score(SharedEngine& shared, Batch prompts, Batch completions, double temperature) {
  check(SamplingSettings{.temperature = temperature});
  const auto rollouts = shared.use([&](Engine& engine) { return engine.join(prompts, completions); });
  const std::vector<const Rollout*> addresses = addresses_of(rollouts);
  std::vector<decltype(to_array<float>({}))> log_probs;
  for (Scorer::Rollouts rest = addresses; !rest.empty();) {
    check_signals();
    std::vector<Scores> slice = shared.use([&](Engine& engine) {
      return engine.scorer().score(rest.first(engine.scorer().first_batch(rest)), temperature);
    });
    for (Scores& scores : slice) log_probs.push_back(to_array(std::move(scores.log_probs)));
    rest = rest.subspan(slice.size());
  }
  return log_probs;
}

template <typename Value>
auto record_column(Value TokenRecord::* field) {
  return [field](const Rollout& rollout) {
    std::vector<Value> values;
    for (const TokenRecord& record : rollout.records) values.push_back(record.*field);
    return to_array(std::move(values));
  };
}

void set_vocabulary(Engine& engine, int size, const Tokens& ends) {
  engine.sampler().set_vocabulary(size, ends);
}

void set_token_texts(Engine& engine, TokenTexts texts) { engine.sampler().set_token_texts(std::move(texts)); }

TokenTexts token_texts(const std::vector<nb::bytes>& bytes, Tokens special) {
  TokenTexts texts{.special = std::move(special)};
  for (const nb::bytes& text : bytes) texts.bytes.emplace_back(text.c_str(), text.size());
  std::ranges::sort(texts.special);
  return texts;
}

double supervise(Engine& engine, Batch prompts, Batch completions, double learning_rate) {
  return EngineLearner(engine).supervise(prompts, completions, learning_rate);
}

Index state_bytes(Engine& engine) {
  Index bytes = 0;
  for (const Arena::Buffer& buffer : engine.optimizer().state()) bytes += buffer.tensor.bytes();
  return bytes;
}

}  // namespace

void bind_engine(nb::module_& module) {
  nb::class_<Rollout>(module, "Rollout")
      .def_prop_ro("response",
                   [](const Rollout& self) { return Tokens(self.response().begin(), self.response().end()); })
      .def_prop_ro("log_probs", record_column(&TokenRecord::log_prob))
      .def_prop_ro("versions", record_column(&TokenRecord::version))
      .def_prop_ro("routes", [](const Rollout& self) { return to_array(self.routes); })
      .def_prop_ro("truncated", [](const Rollout& self) { return self.finish == Finish::kLength; });

  nb::class_<TokenTexts>(module, "TokenTexts").def(nb::new_(&token_texts), "texts"_a, "special"_a);

  nb::enum_<RandomRoutes>(module, "RandomRoutes")
      .value("plain", RandomRoutes::kPlain)
      .value("uniform", RandomRoutes::kUniform)
      .value("skewed", RandomRoutes::kSkewed);

  bind_host<Engine>(module, "Engine")
      .def_static("open", &open_engine, "folder"_a, "settings"_a, "training"_a = false,
                  "random_seed"_a = nb::none(), "options"_a = BackendOptions{},
                  "longest_prompt"_a = kAssumedPromptTokens, "rounding"_a = nb::none(),
                  "routes"_a = RandomRoutes::kPlain)
      .def_prop_ro("warnings", locked(&Engine::warnings))
      .def_prop_ro("device", locked([](Engine& engine) { return engine.backend().description(); }))
      .def_prop_ro("gpu_kernels", locked([](Engine& engine) { return engine.backend().kernels(); }))
      .def_prop_ro("state_bytes", locked(&state_bytes))
      .def("set_vocabulary", locked(&set_vocabulary), "size"_a, "end_tokens"_a)
      .def("set_token_texts", locked(&set_token_texts))
      .def("generate", &generate, "prompts"_a, "sampling"_a, "seed"_a = 0)
      .def("score", &score, "prompts"_a, "completions"_a, "temperature"_a = 1.0)
      .def("supervise", locked(&supervise), "prompts"_a, "completions"_a, "learning_rate"_a)
      .def("save_model", locked(&Engine::save_model));
}

}  // namespace halfbyte::python
