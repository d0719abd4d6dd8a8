// Several buffers, read or written as one run of bytes. A message therefore does not depend on how
// a rank happens to hold it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "transport/prefetch.h"

namespace lockstep::transport {

class Stream {
 public:
  Stream() = default;
  explicit Stream(std::span<std::byte> buffer) { append(buffer); }

  void append(std::span<std::byte> buffer) {
    if (buffer.empty()) return;
    pieces_.push_back({size_, buffer});
    size_ += buffer.size();
  }

  void append(const Stream& more) {
    for (const Piece& piece : more.pieces_) append(piece.bytes);
  }

  size_t size() const { return size_; }
  // Empty unless it is one buffer.
  std::span<std::byte> only_buffer() const {
    return pieces_.size() == 1 ? pieces_.front().bytes : std::span<std::byte>();
  }
  // As much of that range as it has.
  Stream part(size_t offset, size_t length) const {
    Stream found;
    for_each_run(offset, offset < size_ ? std::min(length, size_ - offset) : 0,
                 [&](std::span<std::byte> run, size_t /*done*/) { found.append(run); });
    return found;
  }

  // Calls visit(run, bytes visited so far) for each contiguous run of the given range.
  template <class Visit>
  void for_each_run(size_t offset, size_t length, Visit visit) const {
    if (length == 0) return;
    auto piece = std::ranges::upper_bound(pieces_, offset, {}, &Piece::offset) - 1;
    for (size_t done = 0; done < length; ++piece) {
      const std::span<std::byte> rest = piece->bytes.subspan(offset + done - piece->offset);
      const std::span<std::byte> run = rest.first(std::min(rest.size(), length - done));
      visit(run, done);
      done += run.size();
    }
  }

  void read(size_t offset, std::span<std::byte> to) const {
    for_each_run(offset, to.size(),
                 [&](std::span<std::byte> run, size_t done) { copy(run, to.data() + done); });
  }

  void write(size_t offset, std::span<const std::byte> from) const {
    for_each_run(offset, from.size(), [&](std::span<std::byte> run, size_t done) {
      if (run.data() != from.data() + done) copy(from.subspan(done, run.size()), run.data());
    });
  }

  void write(const Stream& from) const {
    from.for_each_run(0, from.size(),
                      [&](std::span<std::byte> run, size_t done) { write(done, run); });
  }

 private:
  struct Piece {
    size_t offset;
    std::span<std::byte> bytes;
  };

  static void copy(std::span<const std::byte> from, std::byte* to) {
    size_t done = 0;
    for (; done + kCacheLine <= from.size(); done += kCacheLine) {
      prefetch_ahead_of(from.data() + done);
      std::memcpy(to + done, from.data() + done, kCacheLine);
    }
    std::memcpy(to + done, from.data() + done, from.size() - done);
  }

  std::vector<Piece> pieces_;
  size_t size_ = 0;
};

}  // namespace lockstep::transport
