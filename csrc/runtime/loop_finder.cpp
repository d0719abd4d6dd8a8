#include "runtime/loop_finder.h"

#include <algorithm>
#include <utility>

namespace lockstep::runtime {
namespace {

constexpr int64_t kFewestTurns = 3;
// Fewer would not repay a launch, unless the loop waits for the device in each turn anyway.
constexpr int64_t kFewestWrites = 64;

}  // namespace

void LoopFinder::on_write(Trail& trail, bool is_pending) {
  if (!is_pending && work_since_ == now_) ++work_since_;
  trail.last_use = ++now_;
}

void LoopFinder::on_read(Trail& trail) {
  const int64_t last_use = std::exchange(trail.last_use, now_);
  note_age(last_use > start_ ? now_ - last_use : INT64_MAX);
  const int64_t last_read = std::exchange(trail.last_read, now_);
  if (last_read == now_) return;
  const int64_t period = last_read >= start_ ? now_ - last_read : 0;
  const bool repeats = std::exchange(trail.period, period) == period && period > 0 &&
                       greatest_age_since(last_read) <= 2 * period;
  trail.turns = repeats ? trail.turns + 1 : 1;
  // A short loop within a longer step is not worth cutting that in three.
  if (trail.turns < kFewestTurns || 2 * (trail.turns + 1) * period < now_ - work_since_) return;
  if (anchor_ != &trail && now_ <= anchor_expiry_) return;
  anchor_ = &trail;
  anchor_expiry_ = now_ + period;
  const int64_t pending = now_ - last_cut_;
  is_cut_due_ = pending >= kFewestWrites || (last_wait_ >= last_read && pending >= period / 2);
}

void LoopFinder::on_cut(bool was_for_the_loop) {
  last_cut_ = work_since_ = now_;
  is_cut_due_ = false;
  if (was_for_the_loop) return;
  start_ = now_;
  anchor_expiry_ = 0;
  oldest_reads_.clear();
}

void LoopFinder::note_age(int64_t age) {
  while (!oldest_reads_.empty() && oldest_reads_.back().age <= age) oldest_reads_.pop_back();
  oldest_reads_.push_back({now_, age});
}

int64_t LoopFinder::greatest_age_since(int64_t time) const {
  return std::ranges::upper_bound(oldest_reads_, time, {}, &Read::time)->age;
}

}  // namespace lockstep::runtime
