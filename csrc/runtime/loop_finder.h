// Notices a loop that never syncs, and says where to cut it so that its programs repeat.
//
// Time is counted in writes. A loop shows as a storage that is read at even intervals while nothing
// much older is. The layers of a model may share a mask, but each reads weights of its own.
#pragma once

#include <cstdint>
#include <vector>

namespace lockstep::runtime {

// Not thread-safe.
class LoopFinder {
 public:
  // What it keeps about each storage.
  struct Trail {
    int64_t last_use = 0;
    int64_t last_read = 0;
    int64_t period = 0;
    int64_t turns = 0;
  };

  void on_write(Trail& trail, bool is_pending);
  void on_read(Trail& trail);
  // A loop that autograd records is a part of one step, and is left whole.
  void on_read_for_autograd() { note_age(INT64_MAX); }
  // A loop whose reads leave nothing pending needs no cuts of another kind.
  void on_wait_for_device(bool computes_all) {
    work_since_ = now_;
    (computes_all ? last_cut_ : last_wait_) = now_;
  }

  bool is_cut_due() const { return is_cut_due_; }
  // After a cut of all that is pending. One for another cause ends whatever loop there was.
  void on_cut(bool was_for_the_loop);

 private:
  struct Read {
    int64_t time;
    // Since the storage's previous use.
    int64_t age;
  };

  void note_age(int64_t age);
  int64_t greatest_age_since(int64_t time) const;

  int64_t now_ = 1;
  int64_t start_ = 1;
  int64_t last_cut_ = 1;
  int64_t last_wait_ = 0;
  // When the step began. The uploads of a model, before any work, are no part of it.
  int64_t work_since_ = 1;
  // Those with no later one of as great an age.
  std::vector<Read> oldest_reads_;
  // Whose reads the cuts follow, so that all fall at one place of the loop. It is only compared.
  const Trail* anchor_ = nullptr;
  int64_t anchor_expiry_ = 0;
  bool is_cut_due_ = false;
};

}  // namespace lockstep::runtime
