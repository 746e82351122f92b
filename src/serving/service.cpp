#include "serving/service.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/check.h"
#include "settings/checks.h"

namespace halfbyte {
namespace {

/// A GPU's cache takes what is free. The host's would fill with old prefixes for no gain, as a CPU is
/// already busy with few sequences.
constexpr Index kCpuCacheTokens = Index{1} << 16;

}  // namespace

Service::Service(Engine& engine, const Options& options)
    : engine_(engine),
      streams_(engine),
      capacity_(options.capacity),
      context_(engine.model().config.max_positions) {
  const EngineSettings& settings = engine.settings().engine;
  if (settings.kv_tokens > 0) context_ = std::min<Index>(context_, settings.kv_tokens);
  engine.plan_for_serving(options.takes_weights);
  if (options.takes_weights) update_ = std::make_unique<WeightUpdate>(engine);
  engine.sampler().reserve(
      engine.backend().is_gpu() ? settings.max_sequences : ceil_div(kCpuCacheTokens, context_), context_);
  doorbell_ = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  if (doorbell_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  report();
}

Service::~Service() { close(doorbell_); }

void Service::run() {
  while (const std::optional<std::vector<Task>> tasks = wait_for_work()) {
    for (const Task& task : *tasks) task();
    if (update_ && update_->is_running()) update_weights([&] { update_->step(); });
    fresh_.pieces = streams_.step();
    report();
  }
}

void Service::stop() {
  const std::scoped_lock lock(mutex_);
  is_stopping_ = true;
  has_mail_.notify_one();
}

std::optional<StreamId> Service::submit(Order order) {
  check(order.sampling);
  check_stops(engine_.model().config, order.sampling);
  ensure(order.sampling.stop.empty(), "stop strings are the front end's, which also cuts the text");
  for (const Tokens& prompt : order.prompts) {
    engine_.sampler().check_prompt(prompt, "the prompt");  // It reads only the config.
    require(std::ssize(prompt) + order.sampling.max_tokens <= context_, "a prompt of ", prompt.size(),
            " tokens and ", order.sampling.max_tokens, " more go beyond the context of ", context_);
  }
  const std::scoped_lock lock(mutex_);
  if (opened_ - closed_ + std::ssize(order.prompts) > capacity_) return std::nullopt;
  const StreamId first = opened_;
  opened_ += std::ssize(order.prompts);
  inbox_.emplace_back([this, first, held = std::move(order)] { streams_.open(first, held); });
  has_mail_.notify_one();
  return first;
}

void Service::cancel(StreamId id) {
  post([this, id] { streams_.close(id); });
}

void Service::load_weights(std::filesystem::path folder, Version version) {
  ensure(update_ != nullptr, "this service was not opened to take weights");
  post([this, path = std::move(folder), version] { update_weights([&] { update_->start(path, version); }); });
}

Service::News Service::take_news() {
  const std::scoped_lock lock(mutex_);
  eventfd_t rings = 0;
  eventfd_read(doorbell_, &rings);
  return std::exchange(outbox_, {});
}

Service::Status Service::status() const {
  const std::scoped_lock lock(mutex_);
  Status status = status_;
  status.samples = opened_ - closed_;
  return status;
}

void Service::post(Task task) {
  const std::scoped_lock lock(mutex_);
  inbox_.push_back(std::move(task));
  has_mail_.notify_one();
}

std::optional<std::vector<Service::Task>> Service::wait_for_work() {
  const bool is_busy = !streams_.is_idle() || (update_ && update_->is_running());
  std::unique_lock lock(mutex_);
  has_mail_.wait(lock, [&] { return is_busy || is_stopping_ || !inbox_.empty(); });
  if (is_stopping_) return std::nullopt;
  return std::exchange(inbox_, {});
}

void Service::update_weights(const Task& advance) {
  try {
    advance();
    if (!update_->is_running()) fresh_.weights_error = "";
  } catch (const InputError& error) {
    fresh_.weights_error = error.what();
  } catch (const std::filesystem::filesystem_error& error) {
    fresh_.weights_error = error.what();
  }
}

void Service::report() {
  const News news = std::exchange(fresh_, {});
  const Scheduler& scheduler = engine_.sampler().scheduler();
  const std::scoped_lock lock(mutex_);
  closed_ = streams_.closed();
  status_ = {.pages = scheduler.pool().size(),
             .pages_in_use = scheduler.pool().size() - scheduler.pool().available(),
             .drawn_tokens = streams_.drawn_tokens(),
             .cached_tokens = scheduler.counters().cached_tokens,
             .preemptions = scheduler.counters().preemptions,
             .version = engine_.weights().version()};
  for (const auto& [id, piece] : news.pieces) outbox_.pieces[id].append(piece);
  if (news.weights_error) outbox_.weights_error = news.weights_error;
  if (news.weights_error || !news.pieces.empty()) eventfd_write(doorbell_, 1);
}

}  // namespace halfbyte
