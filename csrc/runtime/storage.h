// The memory behind xla tensors, as graph values.
#pragma once

#include <optional>

#include "graph/sparse_rows.h"
#include "graph/view.h"
#include "runtime/device.h"

namespace lockstep::runtime {

// A value whose row-major order is the storage's contents from byte `begin` on.
struct Segment {
  int64_t begin;
  graph::Value value;

  int64_t end() const { return begin + value.shape().bytes(); }
};

// Holds disjoint segments, usually one. A write that covers whole segments replaces them, so the
// gradients in a DDP bucket stay separate values that never depend on the bucket's old contents.
// Bytes in no segment are undefined and read as zero.
//
// Of a sparse gradient, a cut computes only the rows. Each read of all of it gets a table of its
// own, so that what ops make of it does not depend on whether one was ever computed.
//
// Not thread-safe: use it under its device's mutex.
class Storage final : public Holder {
 public:
  explicit Storage(int64_t bytes) : bytes_(bytes) {}

  // Set if programs are partitioned. A write then leaves the tiling of a segment as it was.
  static inline std::atomic<bool> keeps_tilings{false};

  graph::Value read(const graph::View& view);
  void write(const graph::View& view, const graph::Value& value);

  // The segment that holds all of `view`, if one does and has its dtype.
  std::optional<Segment> segment_holding(const graph::View& view) const;

  // Values whose elements, end to end, are those of `view` in row-major order. They are the
  // segments themselves where possible, which spares a collective from joining and splitting them.
  graph::Values read_pieces(const graph::View& view);
  // `pieces` are shaped as read_pieces returned them.
  void write_pieces(const graph::View& view, std::span<const graph::Value> pieces);

  // Whether `view` has each of the storage's elements once.
  bool is_all(const graph::View& view) const;
  // Null if it has none, or none that is known yet.
  const graph::Tiling* tiling(const graph::View& view) const;
  // The tiling that the user has given to that very view, which its reads have from then on.
  const graph::Tiling* mark(const graph::View& view) const;
  void set_mark(const graph::View& view, const graph::Tiling* tiling);
  bool has_marks() const { return !marks_.empty(); }
  // Forgets all marks, and makes `value` the only segment, whatever its tiling.
  void reset(graph::Value value);

  // Null unless it holds a sparse gradient, and `view` is that.
  const graph::SparseRows* sparse_rows(const graph::View& view) const;

  // Keeps the contents, as far as they fit.
  void resize(int64_t bytes);

  void append_pending(graph::Values& values) const override;

  // That of the first node that was made after it.
  const uint64_t birth = graph::Node::now();

 private:
  using Segments = std::span<const Segment>;
  struct Mark {
    graph::Ints view;
    const graph::Tiling* tiling;
  };

  graph::Value read_unmarked(const graph::View& view);
  bool write_sparse(const graph::View& view, const graph::Value& value);

  Segments overlapping(int64_t begin, int64_t end) const;
  Segment merge(int64_t begin, int64_t end, graph::DType dtype) const;
  void replace(Segments old, Segment segment);

  int64_t bytes_;
  std::vector<Segment, graph::Recycler<Segment>> segments_;  // In order of position.
  std::vector<Mark> marks_;
  // What the one segment is made of.
  std::unique_ptr<graph::SparseRows> sparse_;
  // Then zeros are a gradient that awaits its next rows.
  bool has_been_sparse_ = false;
};

}  // namespace lockstep::runtime
