// Programs by structure. Keys are compared in full, so a hash alone never decides what runs.
#pragma once

#include <list>
#include <unordered_map>

#include "runtime/program.h"

namespace lockstep::runtime {

// Not thread-safe. Each tier has its own account, so a flood of new graphs evicts no compiled one.
class ProgramCache {
 public:
  // What is known of a program's past. That of an evaluated one outlives it for a while.
  struct History {
    int64_t number = 0;
    // These two count the cache's lookups.
    int64_t earning_since = 0;
    int64_t last_use = 0;
    // Since `earning_since`, by device.
    graph::Ints runs;
  };
  struct Entry {
    std::shared_ptr<Program> program;
    // The higher of those that it has or is getting.
    Tier tier;
    History history;
  };
  struct Holdings {
    int64_t programs = 0;
    int64_t ops = 0;
    int64_t bytes = 0;
  };

  const std::list<Entry>& by_recency() const { return by_recency_; }
  const Holdings& holdings(Tier tier) const { return holdings_.at(static_cast<size_t>(tier)); }

  // Null if it is not there. Otherwise it becomes the most recent.
  Entry* find(const graph::Key& key);
  // That of a key which `find` has just missed. Its number is 0 if nothing is known.
  History recall(const graph::Key& key);
  Entry& insert(Entry entry);
  void promote(Entry& entry);

  // The tier must have a program.
  const Entry& oldest(Tier tier) const;
  // Returns the program, for the caller to free at leisure.
  std::shared_ptr<Program> forget_oldest(Tier tier);

 private:
  using KeyReference = std::reference_wrapper<const graph::Key>;

  void account_for(const Entry& entry, int64_t sign);

  std::list<Entry> by_recency_;
  std::unordered_map<KeyReference, std::list<Entry>::iterator, graph::KeyHash,
                     std::equal_to<graph::Key>>
      by_key_;
  std::unordered_map<size_t, History> forgotten_;
  std::array<Holdings, 2> holdings_;
  int64_t lookups_ = 0;
};

}  // namespace lockstep::runtime
