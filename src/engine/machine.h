#pragma once

// Which machine to plan for, when the plan is only to be shown.

#include "engine/plan.h"

namespace halfbyte {

/// In GiB. One that is 0 is this machine's.
struct MachineSizes {
  double device = 0;
  double host = 0;
};

struct Machine {
  Capacity capacity;
  bool is_stand_in = false;  ///< An H200, for a model that does not fit this machine's CPU.
};

Machine machine_to_plan_for(const Model& model, const Settings& settings, Purpose purpose, MachineSizes sizes,
                            int longest_prompt, std::optional<Rank> rank);

}  // namespace halfbyte
