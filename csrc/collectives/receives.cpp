#include "collectives/receives.h"

#include <list>

#include "collectives/job.h"
#include "collectives/side_calls.h"
#include "runtime/process.h"

namespace lockstep::collectives {
namespace {

class Receive;

// In the order of posting. Never freed, since it may hold tensors that Python owns.
struct Unstarted {
  std::mutex mutex;
  std::list<std::shared_ptr<Receive>> receives;
};

Unstarted& unstarted() {
  static Unstarted& instance = *new Unstarted;
  return instance;
}

class Receive final : public Pending {
 public:
  Receive(transport::Call call, at::Tensor tensor)
      : call_(std::move(call)), tensor_(std::move(tensor)) {}

  bool is_done() override {
    if (!started_) {
      // The sender may be waiting for one of these.
      if (is_leading_thread()) runtime::device().submit_effects();
      if (!job_transport().can_receive(call_)) return false;
      start_in_order({});
    }
    return !rest_ || rest_->is_done();
  }

  int wait(Timeout timeout) override {
    if (!started_) start_in_order(timeout);
    return rest_ ? rest_->wait({}) : call_.peer;
  }

 private:
  bool competes_with(const Receive& other) const {
    return call_.group_key() == other.call_.group_key() && call_.tag == other.call_.tag &&
           (call_.peer == other.call_.peer || call_.peer == transport::kAnyRank ||
            other.call_.peer == transport::kAnyRank);
  }

  // Earlier receives have first claim on a message, whichever is waited for first.
  void start_in_order(Timeout timeout) {
    std::vector<std::shared_ptr<Receive>> due;
    {
      const std::scoped_lock lock(unstarted().mutex);
      auto& receives = unstarted().receives;
      for (auto next = receives.begin();
           next != receives.end() && (due.empty() || due.back().get() != this);) {
        if (competes_with(**next)) {
          due.push_back(std::move(*next));
          next = receives.erase(next);
        } else {
          ++next;
        }
      }
    }
    for (const auto& receive : due) {
      receive->call_.timeout = timeout.value_or(receive->call_.timeout);
      receive->rest_ = communicate(receive->call_, {}, receive->tensor_);
      receive->started_ = true;
    }
    TORCH_CHECK(started_, call_.description, " has already failed");
  }

  transport::Call call_;
  at::Tensor tensor_;
  bool started_ = false;
  std::shared_ptr<Pending> rest_;
};

}  // namespace

std::shared_ptr<Pending> post_receive(transport::Call call, at::Tensor tensor) {
  const std::scoped_lock lock(unstarted().mutex);
  return unstarted().receives.emplace_back(
      std::make_shared<Receive>(std::move(call), std::move(tensor)));
}

}  // namespace lockstep::collectives
