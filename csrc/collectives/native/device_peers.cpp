#include "collectives/native/device_peers.h"

#include <algorithm>
#include <list>
#include <map>
#include <sstream>

#include "collectives/journal.h"
#include "runtime/diagnosis/metrics.h"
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
    Wait& wait = begin(call, entry.origin());
    try {
      const bool were_agreed = were_agreed_on(call);
      if (!were_agreed && !agree_on(call, runner)) {
        withdraw();
        return nullptr;
      }
      announce_next(call.members, runner);
      const std::scoped_lock lock(mutex_);
      // One that has only announced the program may yet be lost before it launches it.
      std::erase_if(wait.absent, [&](int member) { return !were_agreed || member == rank_; });
      wait.is_launched = true;
      return program;
    } catch (const std::exception&) {
      withdraw();
      throw;
    }
  }

  void part() override {
    const std::scoped_lock lock(mutex_);
    waits_.pop_front();
  }

  void check_progress() override {
    const std::scoped_lock lock(mutex_);
    if (waits_.empty()) return;
    if (stop_reason_) throw transport::Error(transport::explain_stop(*stop_reason_));
    if (Clock::now() < waits_.back().next_look) return;
    try {
      look_for_members(waits_.back());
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
          group(transport::fingerprint("", absent)),
          number(number),
          deadline(rank, description, call.timeout, no_interrupt, origin) {}

    // So that a store is asked no more often in a large job than in a small one.
    Clock::duration pause() const {
      return std::chrono::seconds(1) +
             (absent.size() * absent.size() * std::chrono::microseconds(20));
    }

    std::string mark() const { return std::to_string(group) + " " + std::to_string(number); }

    // Whether a member that has published `other` has come at least this far.
    bool is_reached_by(const std::string& other) const {
      uint64_t its_group = 0;
      uint64_t its_number = 0;
      std::istringstream(other) >> its_group >> its_number;
      return its_group == group && its_number >= number;
    }

    const std::string description;
    const std::string origin;
    const transport::Interrupt no_interrupt;
    transport::Ranks absent;
    const uint64_t group;
    // Counts the group's meetings.
    const uint64_t number;
    transport::Deadline deadline;
    bool is_launched = false;
    Clock::time_point next_look = Clock::now() + std::chrono::seconds(1);
    Clock::time_point next_roll_call = Clock::now() + pause();
  };

  static std::string key(const char* kind, int rank) { return kind + std::to_string(rank); }

  Wait& begin(const runtime::FirstCall& call, const std::string& origin) {
    const std::scoped_lock lock(mutex_);
    if (stop_reason_) throw transport::Error(transport::explain_stop(*stop_reason_));
    return waits_.emplace_back(rank_, call, ++meeting_counts_[call.members], origin);
  }

  void withdraw() {
    const std::scoped_lock lock(mutex_);
    waits_.pop_back();
  }

  void announce_next(const graph::Ints& members, runtime::Runner& runner) {
    std::array<uint64_t, 2> prints{};
    if (const std::shared_ptr<const Program> next = runner.next_among(members))
      prints = prints_of(next->first_call().value());
    announcements_[members] = runner.start_gather(members, prints);
  }

  static std::array<uint64_t, 2> prints_of(const runtime::FirstCall& call) {
    return {call.fingerprint, call.program_fingerprint};
  }

  // Every member sees the same announcements, and one that was made is kept. So all answer alike.
  bool were_agreed_on(const runtime::FirstCall& call) {
    const auto announced = announcements_.extract(call.members);
    if (!announced) return false;
    const std::vector<uint64_t> prints = announced.mapped()();
    for (size_t i = 0; i < prints.size(); ++i) {
      if (prints[i] != prints_of(call)[i % 2]) return false;
    }
    runtime::metrics::count("MetAhead");
    return true;
  }

  // False if only the first calls of the members' programs are the same.
  bool agree_on(const runtime::FirstCall& call, runtime::Runner& runner) const {
    const std::vector<uint64_t> prints = runner.start_gather(call.members, prints_of(call))();
    bool are_alike = true;
    for (size_t i = 0; i < call.members.size(); ++i) {
      if (prints[2 * i] != call.fingerprint) {
        const std::string cause = transport::explain_mismatch(static_cast<int>(call.members[i]),
                                                              description_at(i, call, runner));
        throw transport::Error(transport::explain_giving_up(rank_, call.description, cause));
      }
      are_alike = are_alike && prints[(2 * i) + 1] == call.program_fingerprint;
    }
    return are_alike;
  }

  // Every member has seen the mismatch, and so makes this call.
  static std::string description_at(size_t position, const runtime::FirstCall& call,
                                    runtime::Runner& runner) {
    std::array<uint64_t, 32> words{};
    call.description.copy(reinterpret_cast<char*>(words.data()), sizeof(words) - 1);
    return reinterpret_cast<const char*>(
        &runner.start_gather(call.members, words)()[position * words.size()]);
  }

  void look_for_members(Wait& wait) {
    wait.next_look = Clock::now() + std::chrono::seconds(1);
    if (const auto failure = store_.try_get("failure")) wait.deadline.give_up(*failure);
    if (std::exchange(published_mark_, wait.mark()) != wait.mark())
      store_.put(key("at/", rank_), published_mark_);
    if (Clock::now() >= wait.next_roll_call) {
      std::erase_if(wait.absent, [&](int member) {
        const std::optional<std::string> place = store_.try_get(key("at/", member));
        if (place == "the end" && !wait.is_launched)
          wait.deadline.give_up(explain_loss(member, State::kLeft, ""));
        return member != rank_ && place && (place == "the end" || wait.is_reached_by(*place));
      });
      wait.next_roll_call = Clock::now() + wait.pause();
    }
    // Unless it is behind a program, this rank stays listed until the meeting ends, so that a stuck
    // interconnect times out too.
    transport::Ranks others = wait.absent;
    if (others.size() > 1 || waits_.size() > 1) std::erase(others, rank_);
    if (!others.empty()) wait.deadline.check(others);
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
  // Only the launch thread uses these.
  std::map<graph::Ints, runtime::Runner::Gathering> announcements_;
  std::mutex mutex_;
  std::map<graph::Ints, uint64_t> meeting_counts_;
  // Of the programs that have not ended. The last says how far this rank has come.
  std::list<Wait> waits_;
  std::string published_mark_;
  std::optional<std::string> stop_reason_;
};

}  // namespace

std::shared_ptr<runtime::Peers> make_device_peers(int rank, int device, pjrt::KeyValueStore store) {
  return std::make_shared<DevicePeers>(rank, device, std::move(store));
}

}  // namespace lockstep::collectives
