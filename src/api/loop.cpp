#include "halfbyte/loop.h"

#include "core/check.h"
#include "rl/loop.h"

namespace halfbyte {

Loop::Loop(Learner& learner, const Curriculum& curriculum) {
  require(!learner.learner_->has_gradient(),
          "the learner has a gradient waiting; call step before a loop begins");
  loop_ = std::make_unique<RlLoop>(*learner.engine_, curriculum);
}

Loop::~Loop() = default;

Events Loop::step() { return loop_->step(); }

void Loop::begin(Ticket ticket, const Tokens& prompt) { loop_->episodes().begin_all(ticket, prompt); }

void Loop::begin(Ticket ticket, int sample, const Tokens& prompt, int role) {
  loop_->episodes().begin(ticket, sample, prompt, role);
}

bool Loop::extend(Ticket ticket, int sample, const Tokens& tokens) {
  return loop_->episodes().extend(ticket, sample, tokens);
}

void Loop::finish(Ticket ticket, int sample, double reward) {
  loop_->episodes().finish(ticket, sample, reward);
}

void Loop::save(const std::filesystem::path& folder) {
  loop_->start_saving(folder);
  loop_->is_saved(true);
}

void Loop::resume(const std::filesystem::path& folder) { loop_->resume(folder); }

}  // namespace halfbyte
