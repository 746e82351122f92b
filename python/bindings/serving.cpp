#include "bindings.h"
#include "serving/service.h"

namespace halfbyte::python {
namespace {

/// A service, and the engine that it must not outlive.
struct SharedService {
  SharedService(std::shared_ptr<SharedEngine> shared, Index capacity, bool takes_weights)
      : engine(std::move(shared)), service(engine->use([&](Engine& inner) {
          return std::make_unique<Service>(inner, Service::Options{capacity, takes_weights});
        })) {}

  std::shared_ptr<SharedEngine> engine;
  std::unique_ptr<Service> service;
};

const char* finish_reason(const Piece& piece) {
  if (!piece.finish) return "";
  return piece.finish == Finish::kEndToken ? "stop" : "length";
}

/// The error goes as bytes: it may quote those of a damaged file.
auto take_news(SharedService& self) {
  Service::News news = self.service->take_news();
  const std::optional<std::string>& error = news.weights_error;
  return std::pair(std::move(news.pieces),
                   error ? std::optional(nb::bytes(error->data(), error->size())) : std::nullopt);
}

std::map<std::string, Index> status(const SharedService& self) {
  const Service::Status now = self.service->status();
  return {{"samples", now.samples},
          {"pages", now.pages},
          {"pages_in_use", now.pages_in_use},
          {"drawn_tokens", now.drawn_tokens},
          {"cached_tokens", now.cached_tokens},
          {"preemptions", now.preemptions},
          {"version", now.version}};
}

}  // namespace

void bind_serving(nb::module_& module) {
  nb::class_<PromptScore>(module, "PromptScore")
      .def_ro("log_prob", &PromptScore::log_prob)
      .def_ro("rank", &PromptScore::rank)
      .def_ro("alternatives", &PromptScore::alternatives);

  nb::class_<Piece>(module, "Piece")
      .def_ro("tokens", &Piece::tokens)
      .def_ro("log_probs", &Piece::log_probs)
      .def_ro("versions", &Piece::versions)
      .def_ro("alternatives", &Piece::alternatives)
      .def_ro("prompt_scores", &Piece::prompt_scores)
      .def_ro("error", &Piece::error)
      .def_prop_ro("finish", &finish_reason);

  nb::class_<SharedService>(module, "Service")
      .def(nb::init<std::shared_ptr<SharedEngine>, Index, bool>(), "engine"_a, "capacity"_a,
           "takes_weights"_a)
      .def_prop_ro("context", [](const SharedService& self) { return self.service->context(); })
      .def_prop_ro("doorbell", [](const SharedService& self) { return self.service->doorbell(); })
      .def("run", [](SharedService& self) { self.engine->use([&](Engine&) { self.service->run(); }); })
      .def("stop", [](SharedService& self) { self.service->stop(); })
      .def(
          "submit",
          [](SharedService& self, std::vector<Tokens> prompts, const SamplingSettings& sampling,
             std::int64_t seed, int alternatives, bool incremental, std::optional<int> prompt_alternatives) {
            return self.service->submit(
                {std::move(prompts), sampling, seed, alternatives, incremental, prompt_alternatives});
          },
          "prompts"_a, "sampling"_a, "seed"_a, "alternatives"_a, "incremental"_a,
          "prompt_alternatives"_a = nb::none())
      .def("cancel", [](SharedService& self, StreamId id) { self.service->cancel(id); })
      .def("load_weights", [](SharedService& self, const std::filesystem::path& folder,
                              Version version) { self.service->load_weights(folder, version); })
      .def("take_news", &take_news)
      .def("status", &status);
}

}  // namespace halfbyte::python
