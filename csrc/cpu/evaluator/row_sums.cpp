#include "cpu/evaluator/row_sums.h"

#include <algorithm>

#include "cpu/evaluator/elementwise.h"
#include "cpu/evaluator/makers.h"

namespace lockstep::cpu::evaluator {
namespace {

using graph::Op;
using graph::Record;

enum Place : uint8_t { kTable, kIndices, kSource, kPlaces, kWeights };

int64_t width_of(IntSpan dims) { return graph::product(dims.subspan(1)); }

bool is_first_dim(IntSpan dims) { return dims.size() == 1 && dims.front() == 0; }

bool adds_rows(const Record& record) {
  constexpr int64_t kNarrowest = 8;
  if (record.op() != Op::kScatter || record.shape().dtype() != DType::kF32) return false;
  const auto how = record.as<graph::op::Scatter>();
  return how.combiner == graph::Combiner::kSum && is_first_dim(how.dims) &&
         width_of(record.shape().dims()) >= kNarrowest;
}

bool adds_many_rows(const Record& record, const Plan& plan) {
  return adds_rows(record) && plan.fates[record.operands().back()].shape.bytes() >= kLargeBytes / 4;
}

class Rewriter {
 public:
  Rewriter(std::span<const Record> records, Plan& plan)
      : given_(records), plan_(plan), makers_(records, plan) {}

  std::vector<Record> run() && {
    for (const Record& record : given_) {
      if (!adds_many_rows(record, plan_) || !rewrite(record)) records_.push_back(record);
    }
    return makers_.without_dropped(std::move(records_));
  }

 private:
  graph::Shape shape_of(int64_t id) const { return plan_.fates[id].shape; }

  // Null unless the value is made so, and has one use.
  const Record* sole(int64_t id, Op op) const {
    return makers_.has_one_use(id) && makers_.of(id).op() == op ? &makers_.of(id) : nullptr;
  }

  // The one number for each row, or for all, that `factor` repeats.
  std::optional<int64_t> weights_in(int64_t factor, graph::Shape indices) const {
    if (shape_of(factor).rank() == 0) return factor;
    const Record& maker = makers_.of(factor);
    if (maker.op() != Op::kBroadcast) return std::nullopt;
    const int64_t weights = maker.operands().front();
    const IntSpan placement = maker.as<graph::op::Broadcast>().placement;
    for (size_t i = 0; i < placement.size(); ++i) {
      if (placement[i] >= indices.rank() - 1 && shape_of(weights).dims()[i] != 1)
        return std::nullopt;
    }
    return shape_of(weights).size() == indices.size() ? std::optional(weights) : std::nullopt;
  }

  // A source that is read later than it was cannot be overwritten meanwhile, and would be copied.
  bool may_be_put_off(const Record& gather, const Record& scatter) const {
    const int64_t size = shape_of(gather.operands().front()).size();
    return size <= gather.shape().size() ||
           std::none_of(&gather, &scatter + 1, [&](const Record& record) {
             return !is_view(record.op()) && record.shape().size() == size;
           });
  }

  bool rewrite(const Record& scatter) {
    const IntSpan operands = scatter.operands();
    const graph::Shape indices = shape_of(operands[kIndices]);
    const Record* const product = sole(operands.back(), Op::kElementwise);
    const Record* gather = sole(operands.back(), Op::kGather);
    std::optional<int64_t> weights;
    if (product && product->applies(graph::Primitive::kMultiply)) {
      const size_t rows = sole(product->operands()[0], Op::kGather) ? 0 : 1;
      weights = weights_in(product->operands()[1 - rows], indices);
      if (weights) gather = sole(product->operands()[rows], Op::kGather);
    }
    if (!gather || !is_first_dim(gather->as<graph::op::Gather>().dims) ||
        shape_of(gather->operands()[1]) != indices || !may_be_put_off(*gather, scatter))
      return false;
    graph::Ints taken = graph::joined(operands.first(kSource), gather->operands());
    if (weights) taken.push_back(*weights);
    makers_.drop(gather->first_result());
    makers_.drop(operands.back());
    plan_.add_record(records_, Op::kScatter, scatter.words(), scatter.shape(), taken, &scatter);
    return true;
  }

  std::span<const Record> given_;
  Plan& plan_;
  Makers makers_;
  std::vector<Record> records_;
};

bool has_dense_rows(Strided x) {
  x.dims = x.dims.subspan(1);
  x.strides.erase(x.strides.begin());
  return x.is_row_major();
}

// Null for no array.
template <class T>
const T* elements_of(const Strided& x) {
  return reinterpret_cast<const T*>(x.base) + x.offset;
}

}  // namespace

std::vector<Record> with_rows_read_in_place(std::vector<Record> records, Plan& plan) {
  if (std::ranges::none_of(records, [&](const Record& each) { return adds_many_rows(each, plan); }))
    return records;
  return Rewriter(records, plan).run();
}

bool sums_rows(const Record& scatter, const Arrays& operands) {
  const Strided& table = operands[kTable];
  return adds_rows(scatter) &&
         (operands.size() > kPlaces ||
          (operands[kSource].is_row_major() && (table.is_row_major() || table.repeats_elements())));
}

Strided sum_rows(const Processor& processor, Arrays& operands) {
  Strided result = writable(processor, std::move(operands[kTable]));
  const Strided indices = as_indices(processor, std::move(operands[kIndices]));
  const int64_t count = indices.size();
  const int64_t width = width_of(result.dims);
  Strided& source = operands[kSource];
  const bool gathers = operands.size() > kPlaces;
  const Strided places = gathers ? as_indices(processor, std::move(operands[kPlaces])) : Strided();
  const Strided weights =
      operands.size() > kWeights ? row_major(processor, std::move(operands[kWeights])) : Strided();
  if (gathers && !has_dense_rows(source)) source = row_major(processor, std::move(source));
  const kernels::RowSums sums{
      .table = reinterpret_cast<float*>(result.data()),
      .source = elements_of<float>(source),
      .width = width,
      .source_stride = gathers ? source.strides.front() : width,
      .last_place = source.dims.front() - 1,
      .indices = {elements_of<int64_t>(indices), static_cast<size_t>(count)},
      .places = elements_of<int64_t>(places),
      .weights = elements_of<float>(weights),
      .weight_step = weights.size() > 1 ? 1 : 0};
  // Each thread has some of the table's rows, so that a row's terms keep their order.
  processor.for_each_share(result.dims.front(), count * width, [&](int64_t first, int64_t last) {
    processor.loops.add_rows(sums, first, last);
  });
  return result;
}

}  // namespace lockstep::cpu::evaluator
