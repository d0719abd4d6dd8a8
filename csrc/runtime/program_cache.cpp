#include "runtime/program_cache.h"

#include <algorithm>
#include <ranges>

namespace lockstep::runtime {
namespace {

constexpr size_t kMostForgotten = 1 << 14;

// No plugin says what an executable holds on the host. These are estimates, and the CPU's
// platform also watches the count of mappings.
constexpr int64_t kBytesOfAnExecutable = 100'000;
constexpr int64_t kBytesOfACompiledOp = 6'000;

int64_t bytes_held_by(const ProgramCache::Entry& entry) {
  const Program& program = *entry.program;
  if (entry.tier == Tier::kCompiled)
    return kBytesOfAnExecutable + (kBytesOfACompiledOp * program.op_count());
  return static_cast<int64_t>(sizeof(entry) + sizeof(program) +
                              (program.key().capacity() * sizeof(int64_t))) +
         program.evaluator()->estimate().held_bytes;
}

}  // namespace

ProgramCache::Entry* ProgramCache::find(const graph::Key& key) {
  ++lookups_;
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  by_recency_.splice(by_recency_.begin(), by_recency_, found->second);
  by_recency_.front().history.last_use = lookups_;
  return &by_recency_.front();
}

ProgramCache::History ProgramCache::recall(const graph::Key& key) {
  History history{.earning_since = lookups_};
  if (!forgotten_.empty()) {
    if (const auto found = forgotten_.extract(graph::KeyHash()(key))) history = found.mapped();
  }
  history.last_use = lookups_;
  return history;
}

ProgramCache::Entry& ProgramCache::insert(Entry entry) {
  account_for(entry, 1);
  by_recency_.push_front(std::move(entry));
  by_key_.emplace(by_recency_.front().program->key(), by_recency_.begin());
  return by_recency_.front();
}

void ProgramCache::promote(Entry& entry) {
  account_for(entry, -1);
  entry.tier = Tier::kCompiled;
  account_for(entry, 1);
}

const ProgramCache::Entry& ProgramCache::oldest(Tier tier) const {
  return *std::ranges::find(std::views::reverse(by_recency_), tier, &Entry::tier);
}

std::shared_ptr<Program> ProgramCache::forget_oldest(Tier tier) {
  const Entry& entry = oldest(tier);
  std::shared_ptr<Program> program = entry.program;
  account_for(entry, -1);
  if (program->evaluator() != nullptr) {
    if (forgotten_.size() == kMostForgotten) forgotten_.clear();
    // A compiled one must earn its place again.
    forgotten_[graph::KeyHash()(program->key())] =
        tier == Tier::kEvaluated ? entry.history : History{entry.history.number, lookups_};
  }
  by_recency_.erase(by_key_.extract(program->key()).mapped());
  return program;
}

void ProgramCache::account_for(const Entry& entry, int64_t sign) {
  Holdings& holdings = holdings_.at(static_cast<size_t>(entry.tier));
  holdings.programs += sign;
  holdings.ops += sign * entry.program->op_count();
  holdings.bytes += sign * bytes_held_by(entry);
}

}  // namespace lockstep::runtime
