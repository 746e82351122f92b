#include "tools/simulator/sampler.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <ranges>
#include <utility>

namespace halfbyte::simulator {
namespace {

constexpr auto kEndsLater = [](const Response& a, const Response& b) { return a.last_step > b.last_step; };

}  // namespace

SimulatedSampler::SimulatedSampler(const Scenario& scenario, const Placement& placement, const Costs& costs)
    : costs_(costs),
      prompt_tokens_(scenario.setup.prompt_tokens),
      shared_tokens_(prompt_tokens_ / kPageTokens * kPageTokens),
      kv_tokens_(placement.kv_tokens),
      max_sequences_(placement.sequences) {}

void SimulatedSampler::add(Ticket ticket, int length) {
  waiting_.push_back({.ticket = ticket, .length = length, .age = arrivals_++});
}

void SimulatedSampler::cancel(Ticket ticket) {
  const auto belongs = [&](const Response& response) { return response.ticket == ticket; };
  for (const Response& response : running_ | std::views::filter(belongs)) stop(response);
  std::erase_if(running_, belongs);
  std::erase_if(waiting_, belongs);
  std::ranges::make_heap(running_, kEndsLater);
}

std::vector<Response> SimulatedSampler::set_version(Version version, bool recompute) {
  version_ = version;
  if (!recompute) return {};
  std::vector<Response> stopped = std::exchange(running_, {});
  std::ranges::sort(stopped, std::greater{}, &Response::age);
  for (Response& response : stopped) waiting_.push_front(response = stop(response));
  return stopped;
}

/// On average a sequence's last page is half empty.
Index SimulatedSampler::free_tokens() const {
  return kv_tokens_ - context_tokens_ - std::ssize(running_) * (kPageTokens / 2 - shared_tokens_) -
         std::ssize(running_in_group_) * shared_tokens_;
}

bool SimulatedSampler::start(Response response) {
  const bool has_prompt = running_in_group_.contains(response.ticket);
  const Index context = prompt_tokens_ + response.drawn;
  const Index growth = (std::ssize(running_) / 4 + 1) * kPageTokens;
  if (!running_.empty() && free_tokens() < context - (has_prompt ? shared_tokens_ : 0) + growth) return false;

  const auto rows = static_cast<double>(has_prompt ? response.drawn : context);
  prefill_rows_ += rows;
  prefill_pairs_ += rows * (static_cast<double>(context) - rows / 2);
  if (response.drawn == 0) {
    response.first_version = version_;
    response.start = now_;
  }
  response.last_step = step_ + response.length - response.drawn;
  response.version_sum -= version_sum_;
  context_tokens_ += context;
  ++running_in_group_[response.ticket];
  running_.push_back(response);
  std::ranges::push_heap(running_, kEndsLater);
  return true;
}

/// The step that computes a prompt draws a token for the whole group, even if the batch is full.
void SimulatedSampler::draw_first_tokens(Ticket ticket) {
  for (Response& follower : waiting_) {
    if (follower.ticket != ticket) return;
    if (follower.drawn > 0 || follower.length == 1) continue;
    follower.drawn = 1;
    follower.version_sum = follower.first_version = version_;
    follower.start = now_;
  }
}

/// The caller takes it out of `running_`.
Response SimulatedSampler::stop(Response response) {
  response.drawn = response.length - static_cast<int>(response.last_step - step_);
  response.version_sum += version_sum_;
  context_tokens_ -= prompt_tokens_ + response.drawn;
  const auto group = running_in_group_.find(response.ticket);
  if (--group->second == 0) running_in_group_.erase(group);
  return response;
}

void SimulatedSampler::preempt_youngest() {
  const auto youngest = std::ranges::max_element(running_, {}, &Response::age);
  waiting_.push_front(stop(*youngest));
  youngest->last_step = -1;  // It rises to the heap's front, and leaves from there.
  std::ranges::push_heap(running_.begin(), youngest + 1, kEndsLater);
  std::ranges::pop_heap(running_, kEndsLater);
  running_.pop_back();
  ++preemptions_;
}

double SimulatedSampler::schedule() {
  while (running_.size() > 1 && free_tokens() < std::ssize(running_)) preempt_youngest();
  while (!waiting_.empty() && std::ssize(running_) < max_sequences_ && start(waiting_.front())) {
    const Response leader = waiting_.front();
    waiting_.pop_front();
    if (leader.drawn == 0 && std::ssize(running_) == max_sequences_) draw_first_tokens(leader.ticket);
  }
  if (running_.empty()) {
    planned_steps_ = 0;
    prefill_rows_ = prefill_pairs_ = 0;
    return std::numeric_limits<double>::infinity();
  }
  planned_steps_ = running_.front().last_step - step_;
  if (running_.size() > 1) planned_steps_ = std::min(planned_steps_, free_tokens() / std::ssize(running_));
  return now_ + seconds_for(planned_steps_);
}

double SimulatedSampler::seconds_for(Index steps) const {
  if (steps == 0) return 0;
  const auto batch = static_cast<int>(running_.size());
  const auto count = static_cast<double>(steps);
  const double mean_context = static_cast<double>(context_tokens_) + batch * (count - 1) / 2;
  return count * (costs_.decode(batch) + mean_context * costs_.context_token()) +
         (prefill_rows_ > 0 ? costs_.prefill(batch, prefill_rows_, prefill_pairs_) : 0);
}

void SimulatedSampler::advance(Index steps) {
  planned_steps_ = 0;
  if (steps == 0) return;
  const double seconds = seconds_for(steps);
  now_ += seconds;
  busy_seconds_ += seconds;
  step_ += steps;
  version_sum_ += steps * version_;
  context_tokens_ += steps * std::ssize(running_);
  prefill_rows_ = prefill_pairs_ = 0;
}

void SimulatedSampler::run(std::vector<Response>& finished) {
  advance(planned_steps_);
  while (!running_.empty() && running_.front().last_step == step_) {
    std::ranges::pop_heap(running_, kEndsLater);
    finished.push_back(stop(running_.back()));
    running_.pop_back();
  }
}

void SimulatedSampler::interrupt(double time, double resume) {
  // The last planned step may end a response, so it is left to `run`.
  Index low = 0;
  for (Index high = planned_steps_; high - low > 1;) {
    const Index middle = (low + high) / 2;
    (now_ + seconds_for(middle) <= time ? low : high) = middle;
  }
  advance(low);
  // With no pause, the step under way goes on.
  if (resume > time || running_.empty()) now_ = std::max(now_, resume);
}

}  // namespace halfbyte::simulator
