// Wires in memory. As with Gloo, nothing moves until a send has met its receive.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <list>
#include <mutex>
#include <set>
#include <utility>

#include "transport/call.h"
#include "transport/wire.h"

namespace lockstep::transport::testing {

class Switchboard {
 public:
  Wires wires_of(int rank) {
    return {std::make_unique<Plug>(*this, 0, rank), std::make_unique<Plug>(*this, 1, rank)};
  }

  void unplug(int rank) {
    const std::scoped_lock lock(mutex_);
    unplugged_.insert(rank);
    changed_.notify_all();
  }

  bool is_unplugged(int rank) {
    const std::scoped_lock lock(mutex_);
    return unplugged_.contains(rank);
  }

  // From when the wires have carried that many bytes, nothing reaches or leaves `rank`.
  void cut_after(size_t bytes, int rank) {
    const std::scoped_lock lock(mutex_);
    cut_after_ = bytes;
    cut_rank_ = rank;
  }

  size_t bytes_carried() const { return bytes_carried_; }

 private:
  struct Route {
    int wire, tag, from, to;
    bool is_send;
  };

  class End final : public Transfer {
   public:
    End(Switchboard& board, Route route, std::span<std::byte> bytes)
        : board_(board), route_(route), bytes_(bytes) {}
    ~End() override {
      const std::scoped_lock lock(board_.mutex_);
      board_.waiting_.remove(this);
    }

    Outcome wait() override {
      std::unique_lock lock(board_.mutex_);
      board_.changed_.wait(lock,
                           [&] { return is_interrupted_ || is_done_ || board_.is_broken(route_); });
      if (std::exchange(is_interrupted_, false)) return Outcome::kInterrupted;
      return is_done_ ? Outcome::kDone : Outcome::kBroken;
    }
    void interrupt() override {
      const std::scoped_lock lock(board_.mutex_);
      is_interrupted_ = true;
      board_.changed_.notify_all();
    }
    int sender() const override { return route_.from; }
    bool has_begun() const override {
      const std::scoped_lock lock(board_.mutex_);
      return is_done_;
    }

   private:
    friend class Switchboard;

    Switchboard& board_;
    Route route_;
    std::span<std::byte> bytes_;
    bool is_done_ = false;
    bool is_interrupted_ = false;
  };

  class Plug final : public Wire {
   public:
    Plug(Switchboard& board, int wire, int rank) : board_(board), wire_(wire), rank_(rank) {}

    std::unique_ptr<Transfer> send(int peer, int tag, std::span<std::byte> message) override {
      return board_.start({wire_, tag, rank_, peer, true}, message);
    }
    std::unique_ptr<Transfer> receive(int peer, int tag, std::span<std::byte> buffer) override {
      return board_.start({wire_, tag, peer, rank_, false}, buffer);
    }

   private:
    Switchboard& board_;
    int wire_;
    int rank_;
  };

  bool is_broken(const Route& route) const {
    return unplugged_.contains(route.from) || unplugged_.contains(route.to);
  }

  bool meet(const Route& send, const Route& receive) const {
    const bool is_cut =
        bytes_carried_ >= cut_after_ && (send.from == cut_rank_ || send.to == cut_rank_);
    return send.is_send && !receive.is_send && send.wire == receive.wire &&
           send.tag == receive.tag && send.to == receive.to &&
           (receive.from == kAnyRank || receive.from == send.from) && !is_cut && !is_broken(send);
  }

  std::unique_ptr<Transfer> start(Route route, std::span<std::byte> bytes) {
    const std::scoped_lock lock(mutex_);
    if (is_broken(route)) return nullptr;
    auto made = std::make_unique<End>(*this, route, bytes);
    for (End* other : waiting_) {
      End& send = route.is_send ? *made : *other;
      End& receive = route.is_send ? *other : *made;
      if (!meet(send.route_, receive.route_)) continue;
      std::memcpy(receive.bytes_.data(), send.bytes_.data(), send.bytes_.size());
      bytes_carried_ += send.bytes_.size();
      receive.route_.from = send.route_.from;
      send.is_done_ = receive.is_done_ = true;
      waiting_.remove(other);
      changed_.notify_all();
      return made;
    }
    waiting_.push_back(made.get());
    return made;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<End*> waiting_;
  std::set<int> unplugged_;
  size_t cut_after_ = SIZE_MAX;
  int cut_rank_ = 0;
  std::atomic<size_t> bytes_carried_{0};
};

}  // namespace lockstep::transport::testing
