#include "collectives/native/thread_peers.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>

#include "collectives/journal.h"
#include "transport/deadline.h"
#include "transport/link.h"

namespace lockstep::collectives {
namespace {

using runtime::Program;
using transport::State;

struct Meeting {
  std::map<int, std::shared_ptr<const Program>> arrivals;
  // Set by a member that has given up. The others must not launch without it.
  bool is_abandoned = false;
  std::condition_variable changed;
};

struct Room {
  std::mutex mutex;
  // By members, those that are still gathering.
  std::map<graph::Ints, std::shared_ptr<Meeting>> meetings;
  // By rank, how each replica stopped, and why.
  std::map<int, std::pair<State, std::string>> losses;
};

class ThreadPeers final : public runtime::Peers {
 public:
  ThreadPeers(std::shared_ptr<Room> room, int rank) : room_(std::move(room)), rank_(rank) {}

  std::shared_ptr<const Program> meet(const std::shared_ptr<const Program>& program,
                                      runtime::Runner& /*runner*/) override {
    const runtime::FirstCall& call = program->first_call().value();
    const journal::Entry entry(call.description, rank_);
    const transport::Interrupt none;
    transport::Deadline deadline(rank_, call.description, call.timeout, none, entry.origin());
    std::unique_lock lock(room_->mutex);
    throw_if_stopped();
    std::shared_ptr<Meeting>& open = room_->meetings[call.members];
    if (!open) open = std::make_shared<Meeting>();
    const std::shared_ptr<Meeting> meeting = open;
    meeting->arrivals[rank_] = program;
    const auto is_complete = [&] {
      return !meeting->is_abandoned && meeting->arrivals.size() == call.members.size();
    };
    if (is_complete()) {
      room_->meetings.erase(call.members);
      meeting->changed.notify_all();
    }
    try {
      while (!meeting->changed.wait_for(lock, transport::kPollInterval, is_complete)) {
        throw_if_stopped();
        transport::Ranks absent;
        for (const int64_t member : call.members) {
          const auto rank = static_cast<int>(member);
          if (const auto loss = room_->losses.find(rank); loss != room_->losses.end())
            deadline.give_up(explain_loss(rank, loss->second.first, loss->second.second));
          if (!meeting->arrivals.contains(rank)) absent.push_back(rank);
        }
        deadline.check(absent);
      }
    } catch (const std::exception&) {
      meeting->is_abandoned = true;
      throw;
    }
    lock.unlock();

    const std::shared_ptr<const Program>& first = meeting->arrivals.begin()->second;
    bool are_alike = true;
    for (const auto& [rank, other] : meeting->arrivals) {
      const runtime::FirstCall& theirs = other->first_call().value();
      if (theirs.fingerprint != call.fingerprint)
        deadline.give_up(transport::explain_mismatch(rank, theirs.description));
      are_alike = are_alike && (other == first || other->key() == first->key());
    }
    if (!are_alike) return nullptr;
    lock.lock();
    running_.push_back(first);
    return first;
  }

  void part() override {
    const std::scoped_lock lock(room_->mutex);
    running_.pop_front();
  }

  // A member that fails after the meeting may never launch.
  void check_progress() override {
    const std::scoped_lock lock(room_->mutex);
    if (running_.empty()) return;
    const runtime::FirstCall& call = running_.front()->first_call().value();
    for (const auto& [rank, loss] : room_->losses) {
      if (loss.first == State::kFailed && std::ranges::count(call.members, rank) > 0)
        throw transport::Error(transport::explain_giving_up(
            rank_, call.description, explain_loss(rank, loss.first, loss.second)));
    }
  }

  void fail(const std::string& reason) override { stop(State::kFailed, reason); }
  void leave() override { stop(State::kLeft, transport::kFinished); }

 private:
  void stop(State state, const std::string& reason) {
    const std::scoped_lock lock(room_->mutex);
    room_->losses.try_emplace(rank_, state, reason);
  }

  void throw_if_stopped() const {
    if (const auto loss = room_->losses.find(rank_); loss != room_->losses.end())
      throw transport::Error(transport::explain_stop(loss->second.second));
  }

  const std::shared_ptr<Room> room_;
  const int rank_;
  std::deque<std::shared_ptr<const Program>> running_;
};

}  // namespace

std::vector<std::shared_ptr<runtime::Peers>> make_thread_peers(int count) {
  const auto room = std::make_shared<Room>();
  std::vector<std::shared_ptr<runtime::Peers>> peers;
  peers.reserve(count);
  for (int rank = 0; rank < count; ++rank)
    peers.push_back(std::make_shared<ThreadPeers>(room, rank));
  return peers;
}

}  // namespace lockstep::collectives
