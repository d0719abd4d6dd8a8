#include "runtime/program_cache.h"

namespace lockstep::runtime {

std::shared_ptr<Program> ProgramCache::find(const graph::Key& key) {
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  by_recency_.splice(by_recency_.begin(), by_recency_, found->second);
  return by_recency_.front();
}

void ProgramCache::insert(std::shared_ptr<Program> program) {
  by_recency_.push_front(std::move(program));
  by_key_.emplace(by_recency_.front()->key(), by_recency_.begin());
  if (by_recency_.size() <= capacity_) return;
  by_key_.erase(by_recency_.back()->key());
  by_recency_.pop_back();
}

}  // namespace lockstep::runtime
