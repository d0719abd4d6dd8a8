#include "cpu/evaluator/joins.h"

#include <algorithm>
#include <unordered_map>

namespace lockstep::cpu::evaluator {
namespace {

using graph::Ints;
using graph::Op;
using graph::Record;
using graph::Shape;

constexpr size_t kMostParts = 4;
// In elements. A pass over shorter runs gathers them.
constexpr int64_t kShortestRun = 16;

int64_t joined_dim(const Record& join) { return join.as<graph::op::Concatenate>().dim; }

bool has_long_runs(IntSpan dims, int64_t dim) {
  return graph::product(dims.subspan(dim)) >= kShortestRun;
}

Ints with_size(Ints dims, int64_t dim, int64_t size) {
  dims[dim] = size;
  return dims;
}

class Postponer {
 public:
  Postponer(std::span<const Record> records, const kernels::Loops& loops, Plan& plan)
      : given_(records), loops_(loops), plan_(plan), values_(plan.fates.size()) {
    for (const Record& record : given_) {
      for (const int64_t id : record.operands()) {
        Value& value = values_[id];
        value.has_other_readers |= value.reader != nullptr && value.reader != &record;
        value.reader = &record;
      }
    }
  }

  std::vector<Record> run() && {
    for (const Record& record : given_) {
      if (const auto found = passing_.find(&record); found != passing_.end()) {
        apply_to_parts(record, joins_[found->second]);
      } else if (!is_large_join(record) || !put_off(record)) {
        records_.push_back(record);
      }
    }
    return std::move(records_);
  }

 private:
  struct Value {
    const Record* reader = nullptr;
    bool has_other_readers = false;
  };

  // A value that exists only as its parts, until `last` has been applied to them.
  struct Join {
    int64_t id;
    Ints parts;
    int64_t dim;
    const Record* last;
  };

  using Readers = std::vector<const Record*>;

  Shape shape_of(int64_t id) const { return plan_.fates[id].shape; }

  // Null too if another join passes it.
  const Record* only_reader(const Record& record) const {
    const auto [reader, has_other_readers] = values_[record.first_result()];
    return record.is_flagged() || has_other_readers || passing_.contains(reader) ? nullptr : reader;
  }

  // What is stored in the join's stead must be no larger.
  Readers formula_after(const Record& join) const {
    const auto suits = [&](int64_t id) {
      return has_long_runs(shape_of(id).dims(), joined_dim(join));
    };
    if (!std::ranges::all_of(join.operands(), suits)) return {};
    Readers readers;
    for (const Record* next = only_reader(join);
         next != nullptr && loop_of(*next, plan_, loops_) != nullptr; next = only_reader(*next))
      readers.push_back(next);
    while (!readers.empty() && readers.back()->shape().bytes() > join.shape().bytes())
      readers.pop_back();
    return readers;
  }

  // A stack is a join of parts of size 1, or else one that a reshape then cuts up again. Its new
  // dim may lie anywhere in memory, and lies best where a transpose puts it.
  Readers transpose_after(const Record& join) const {
    const int64_t dim = joined_dim(join);
    const Shape part = shape_of(join.operands().front());
    const auto is_alike = [&](int64_t id) { return shape_of(id) == part; };
    if (!std::ranges::all_of(join.operands(), is_alike)) return {};
    Readers readers{only_reader(join)};
    const auto ends_with = [&](Op op) { return readers.back() && readers.back()->op() == op; };
    Ints dims = part.dims();
    if (dims[dim] > 1) {
      dims.insert(dims.begin() + dim, 1);
      if (!ends_with(Op::kReshape) ||
          readers.back()->shape().dims() != with_size(dims, dim, std::ssize(join.operands())))
        return {};
      readers.push_back(only_reader(*readers.back()));
    }
    if (!ends_with(Op::kTranspose)) return {};
    const IntSpan permutation = readers.back()->as<graph::op::Transpose>().permutation;
    return has_long_runs(graph::pick(dims, permutation),
                         graph::inverse_permutation(permutation)[dim])
               ? readers
               : Readers();
  }

  bool put_off(const Record& join) {
    const IntSpan parts = join.operands();
    Readers readers = formula_after(join);
    if (readers.empty()) readers = transpose_after(join);
    if (readers.empty()) return false;
    for (const Record* reader : readers) passing_.emplace(reader, joins_.size());
    joins_.push_back(
        {join.first_result(), {parts.begin(), parts.end()}, joined_dim(join), readers.back()});
    return true;
  }

  void apply_to_parts(const Record& record, Join& join) {
    const Shape whole = record.shape();
    if (record.op() == Op::kTranspose)
      join.dim =
          graph::inverse_permutation(record.as<graph::op::Transpose>().permutation)[join.dim];
    Ints starts(whole.rank());
    for (int64_t& part : join.parts) {
      const int64_t size = is_view(record.op()) ? 1 : shape_of(part).dims()[join.dim];
      const Ints dims = with_size(whole.dims(), join.dim, size);
      Ints operands;
      for (const int64_t id : record.operands())
        operands.push_back(id == join.id ? part : sliced(id, starts, dims));
      part =
          plan_.add_record(records_, record.op(), record.words(), {whole.dtype(), dims}, operands);
      starts[join.dim] += size;
    }
    join.id = record.first_result();
    if (&record == join.last) {
      plan_.fates[join.id].is_wanted_row_major |= record.op() == Op::kTranspose;
      plan_.add_record(records_, Op::kConcatenate,
                       encoding::encode(graph::op::Concatenate{join.dim}), whole, join.parts,
                       &record);
    }
  }

  int64_t sliced(int64_t id, IntSpan starts, IntSpan dims) {
    if (shape_of(id).rank() == 0) return id;
    return plan_.add_record(records_, Op::kSlice, encoding::encode(graph::op::Slice{starts}),
                            {shape_of(id).dtype(), dims}, {&id, 1});
  }

  std::span<const Record> given_;
  const kernels::Loops& loops_;
  Plan& plan_;
  std::vector<Value> values_;
  std::vector<Join> joins_;
  // For a record that is applied to the parts of one of those, its place.
  std::unordered_map<const Record*, size_t> passing_;
  std::vector<Record> records_;
};

}  // namespace

bool is_large_join(const Record& record) {
  return record.op() == Op::kConcatenate && record.operands().size() <= kMostParts &&
         record.shape().bytes() >= kLargeBytes / 2;
}

std::vector<Record> with_joins_put_off(std::vector<Record> records, const kernels::Loops& loops,
                                       Plan& plan) {
  if (std::ranges::none_of(records, is_large_join)) return records;
  return Postponer(records, loops, plan).run();
}

}  // namespace lockstep::cpu::evaluator
