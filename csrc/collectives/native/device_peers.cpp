#include "collectives/native/device_peers.h"

#include <algorithm>
#include <map>

#include "collectives/journal.h"
#include "runtime/runner.h"
#include "transport/deadline.h"
#include "transport/link.h"

namespace lockstep::collectives {
namespace {

using runtime::Program;
using transport::State;
using Clock = std::chrono::steady_clock;

class DevicePeers final : public runtime::Peers {
 public:
  DevicePeers(int rank, int device, pjrt::KeyValueStore store)
      : rank_(rank), device_(device), store_(std::move(store)) {}

  std::shared_ptr<const Program> meet(const std::shared_ptr<const Program>& program,
                                      runtime::Runner& runner) override {
    const runtime::FirstCall& call = program->first_call().value();
    const journal::Entry entry(call.description, device_);
    begin(call, entry.origin());
    const std::vector<uint64_t> prints =
        runner.gather(call.members, std::array{call.fingerprint, call.program_fingerprint});
    bool are_alike = true;
    for (size_t i = 0; i < call.members.size(); ++i) {
      if (prints[2 * i] != call.fingerprint) {
        const std::string cause = transport::explain_mismatch(static_cast<int>(call.members[i]),
                                                              description_at(i, call, runner));
        part();
        throw transport::Error(transport::explain_giving_up(rank_, call.description, cause));
      }
      are_alike = are_alike && prints[(2 * i) + 1] == call.program_fingerprint;
    }
    const std::scoped_lock lock(mutex_);
    wait_->absent.clear();
    if (!are_alike) wait_ = nullptr;
    return are_alike ? program : nullptr;
  }

  void part() override {
    const std::scoped_lock lock(mutex_);
    wait_ = nullptr;
  }

  void check_progress() override {
    const std::scoped_lock lock(mutex_);
    if (!wait_) return;
    if (stop_reason_) throw transport::Error(transport::explain_stop(*stop_reason_));
    if (Clock::now() < wait_->next_look) return;
    try {
      look_for_members(*wait_);
    } catch (const transport::Error& error) {
      stop(State::kFailed, error.what());
      throw;
    }
  }

  void fail(const std::string& reason) override {
    const std::scoped_lock lock(mutex_);
    stop(State::kFailed, reason);
  }

  void leave() override {
    const std::scoped_lock lock(mutex_);
    stop(State::kLeft, transport::kFinished);
  }

 private:
  // From the start of a meeting to the end of its program.
  struct Wait {
    Wait(int rank, const runtime::FirstCall& call, uint64_t number, std::string line)
        : description(call.description),
          origin(std::move(line)),
          absent(call.members.begin(), call.members.end()),
          mark(std::to_string(transport::fingerprint(std::to_string(number), absent))),
          deadline(rank, description, call.timeout, no_interrupt, origin) {}

    // So that a store is asked no more often in a large job than in a small one.
    Clock::duration pause() const {
      return std::chrono::seconds(1) +
             (absent.size() * absent.size() * std::chrono::microseconds(20));
    }

    const std::string description;
    const std::string origin;
    const transport::Interrupt no_interrupt;
    transport::Ranks absent;
    const std::string mark;
    transport::Deadline deadline;
    Clock::time_point next_look = Clock::now() + std::chrono::seconds(1);
    Clock::time_point next_roll_call = Clock::now() + pause();
  };

  static std::string key(const char* kind, int rank) { return kind + std::to_string(rank); }

  void begin(const runtime::FirstCall& call, const std::string& origin) {
    const std::scoped_lock lock(mutex_);
    if (stop_reason_) throw transport::Error(transport::explain_stop(*stop_reason_));
    wait_ = std::make_unique<Wait>(rank_, call, ++meeting_counts_[call.members], origin);
  }

  // Every member has seen the mismatch, and so makes this call.
  static std::string description_at(size_t position, const runtime::FirstCall& call,
                                    runtime::Runner& runner) {
    std::array<uint64_t, 32> words{};
    call.description.copy(reinterpret_cast<char*>(words.data()), sizeof(words) - 1);
    return reinterpret_cast<const char*>(
        &runner.gather(call.members, words)[position * words.size()]);
  }

  void look_for_members(Wait& wait) {
    wait.next_look = Clock::now() + std::chrono::seconds(1);
    if (const auto failure = store_.try_get("failure")) wait.deadline.give_up(*failure);
    if (wait.absent.empty()) return;
    if (std::exchange(published_mark_, wait.mark) != wait.mark)
      store_.put(key("at/", rank_), wait.mark);
    if (Clock::now() >= wait.next_roll_call) {
      std::erase_if(wait.absent, [&](int member) {
        const std::optional<std::string> place = store_.try_get(key("at/", member));
        if (place == "the end") wait.deadline.give_up(explain_loss(member, State::kLeft, ""));
        return place == wait.mark && member != rank_;
      });
      wait.next_roll_call = Clock::now() + wait.pause();
    }
    // This rank stays listed until the meeting ends, so that a stuck interconnect times out too.
    transport::Ranks others = wait.absent;
    if (others.size() > 1) std::erase(others, rank_);
    wait.deadline.check(others);
  }

  // The store may have gone with the rank that served it, and then there is nobody to tell.
  void stop(State state, const std::string& reason) noexcept try {
    if (stop_reason_) return;
    stop_reason_ = reason;
    if (state == State::kLeft) {
      store_.put(key("at/", rank_), "the end");
    } else if (!store_.try_get("failure")) {
      store_.put("failure", explain_loss(rank_, state, reason));
    }
  } catch (const std::exception&) {
    return;
  }

  const int rank_;
  const int device_;
  const pjrt::KeyValueStore store_;
  std::mutex mutex_;
  std::map<graph::Ints, uint64_t> meeting_counts_;
  std::unique_ptr<Wait> wait_;
  std::string published_mark_;
  std::optional<std::string> stop_reason_;
};

}  // namespace

std::shared_ptr<runtime::Peers> make_device_peers(int rank, int device, pjrt::KeyValueStore store) {
  return std::make_shared<DevicePeers>(rank, device, std::move(store));
}

}  // namespace lockstep::collectives
