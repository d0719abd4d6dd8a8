// Compiled programs by structure. Keys are compared in full, so a hash alone never decides a hit.
#pragma once

#include <list>
#include <unordered_map>

#include "runtime/program.h"

namespace lockstep::runtime {

// Not thread-safe. When full, it forgets the program that was used least recently.
class ProgramCache {
 public:
  explicit ProgramCache(size_t capacity) : capacity_(capacity) {}

  using Programs = std::list<std::shared_ptr<Program>>;

  const Programs& by_recency() const { return by_recency_; }
  std::shared_ptr<Program> find(const graph::Key& key);
  void insert(std::shared_ptr<Program> program);

 private:
  using KeyReference = std::reference_wrapper<const graph::Key>;

  size_t capacity_;
  Programs by_recency_;
  std::unordered_map<KeyReference, Programs::iterator, graph::KeyHash, std::equal_to<graph::Key>>
      by_key_;
};

}  // namespace lockstep::runtime
