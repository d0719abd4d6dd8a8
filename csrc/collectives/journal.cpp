#include "collectives/journal.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "runtime/process.h"

namespace lockstep::collectives::journal {
namespace {

namespace spans = runtime::spans;

struct Book {
  std::function<std::string()> find_line;
  std::mutex mutex;
  std::span<char> board;
  // By device and description, the latest first.
  std::map<std::pair<int, std::string>, std::vector<std::string>> lines;
};

// Never freed: a call may be running while static objects are destroyed.
Book& book() {
  static Book& instance = *new Book;
  return instance;
}

}  // namespace

void set_line_finder(std::function<std::string()> find_line) {
  book().find_line = std::move(find_line);
}

void set_board(std::span<char> board) {
  const std::scoped_lock lock(book().mutex);
  book().board = board;
}

void note_call(const std::string& description, bool runs_later) {
  constexpr size_t kMostDescriptions = 4096;
  constexpr size_t kMostLines = 3;
  std::string line = book().find_line ? book().find_line() : "";
  if (line.empty()) return;
  const std::scoped_lock lock(book().mutex);
  if (book().lines.size() > kMostDescriptions) book().lines.clear();
  std::vector<std::string>& lines = book().lines[{runtime::current_index(), description}];
  std::erase(lines, line);
  lines.insert(lines.begin(), std::move(line));
  lines.resize(std::min(lines.size(), runs_later ? kMostLines : 1));
}

Entry::Entry(const std::string& description, int device)
    : description_(description), device_(device) {
  const std::scoped_lock lock(book().mutex);
  if (const auto found = book().lines.find({device, description}); found != book().lines.end()) {
    for (const std::string& line : found->second) origin_ += (origin_.empty() ? "" : " or ") + line;
  }
  post("in");
}

Entry::~Entry() {
  {
    const std::scoped_lock lock(book().mutex);
    post(std::uncaught_exceptions() == 0 ? "after" : "failed in");
  }
  if (!spans::are_kept()) return;
  const auto end = spans::Clock::now();
  spans::add({spans::Track::kCollectives, device_, "xla::wait for " + description_, start_,
              std::min(met, end)});
  spans::add({spans::Track::kCollectives, device_, "xla::move " + description_, met, end});
}

void Entry::post(const char* state) const {
  const std::span<char> board = book().board;
  if (board.empty()) return;
  const std::string line = state + ("\t" + description_) + "\t" + origin_;
  board[line.copy(board.data(), board.size() - 1)] = '\0';
}

}  // namespace lockstep::collectives::journal
