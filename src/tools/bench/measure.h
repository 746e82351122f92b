#pragma once

#include <functional>

#include "backend/backend.h"
#include "core/random.h"
#include "engine/engine.h"
#include "halfbyte/rollout.h"

namespace halfbyte::bench {

/// The median time of `work`, waited for, after one run to warm up.
double median_seconds(Backend& backend, const std::function<void()>& work, int rounds = 5);

/// As `median_seconds`, for a few ops that are too short to time alone: they are replayed many times over.
double replayed_seconds(Backend& backend, const std::function<void()>& ops);

Tokens random_tokens(RandomKey key, int count, int vocabulary);

/// A new adapter's B is zero, under which any product would pass a check. This lasts until the next update.
void make_adapters_count(Engine& engine);

}  // namespace halfbyte::bench
