// Says which line made a call, what this rank is doing, and how long it waited. Thread-safe.
#pragma once

#include <functional>
#include <span>

#include "runtime/diagnosis/spans.h"

namespace lockstep::collectives::journal {

// It returns the user's line that the calling thread is at, such as "train.py:12".
void set_line_finder(std::function<std::string()> find_line);

// Memory that the launcher reads if the job fails. It gets a line such as
// "in\tbarrier\ttrain.py:12".
void set_board(std::span<char> board);

// Call this on the user's thread. A line is no part of a program, so a call that runs later is
// known only by its description, which several lines may share.
void note_call(const std::string& description, bool runs_later);

// A call that is under way.
class Entry {
 public:
  explicit Entry(const std::string& description, int device = 0);
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  ~Entry();

  const std::string& origin() const { return origin_; }

  // When all members had arrived. What follows is moving data.
  runtime::spans::Clock::time_point met = runtime::spans::Clock::time_point::max();

 private:
  void post(const char* state) const;

  const std::string description_;
  const int device_;
  std::string origin_;
  const runtime::spans::Clock::time_point start_ = runtime::spans::Clock::now();
};

}  // namespace lockstep::collectives::journal
