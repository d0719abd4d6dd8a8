#include "cpu/evaluator/window_sums.h"

#include <algorithm>

#include "cpu/evaluator/makers.h"

namespace lockstep::cpu::evaluator {
namespace {

using graph::Op;
using graph::Primitive;
using graph::Record;
using graph::Shape;

// A window is at most this share of the whole.
constexpr int64_t kFewestWindows = 8;

bool updates_a_window(const Record& record, const Plan& plan) {
  return record.op() == Op::kDynamicUpdateSlice && is_float(record.shape().dtype()) &&
         record.shape().bytes() >= kLargeBytes / 4 &&
         kFewestWindows * plan.fates[record.operands()[1]].shape.size() <= record.shape().size();
}

class Rewriter {
 public:
  Rewriter(std::span<const Record> records, Plan& plan)
      : given_(records), plan_(plan), makers_(records, plan), last_terms_(plan.fates.size()) {}

  std::vector<Record> run() && {
    for (const Record& record : given_) {
      if (!rewrite(record)) records_.push_back(record);
    }
    return makers_.without_dropped(std::move(records_));
  }

 private:
  const Record& maker(int64_t id) const { return makers_.of(id); }

  bool is_zeros(int64_t id) const {
    const Record& record = maker(id);
    if (record.op() == Op::kConstant) return record.as<graph::op::Constant>().word == 0;
    const bool keeps_zeros = record.op() == Op::kBroadcast || record.op() == Op::kReshape ||
                             record.applies(Primitive::kConvert);
    return keeps_zeros && is_zeros(record.operands().front());
  }

  bool is_term(int64_t id) const {
    return updates_a_window(maker(id), plan_) && is_zeros(maker(id).operands().front());
  }

  bool rewrite(const Record& record) {
    const DType dtype = record.shape().dtype();
    const bool is_narrow = math_type(dtype) != dtype;
    if (is_narrow && !record.applies(Primitive::kConvert)) return false;
    const Record& sum = is_narrow ? maker(record.operands().front()) : record;
    if (!sum.applies(Primitive::kAdd)) return false;
    std::array terms{sum.operands()[0], sum.operands()[1]};
    std::vector<int64_t> inner;
    if (is_narrow) {
      inner = {sum.first_result(), terms[0], terms[1]};
      for (int64_t& term : terms) {
        if (!maker(term).applies(Primitive::kConvert)) return false;
        term = maker(term).operands().front();
      }
    }
    if (!is_term(terms[1])) std::swap(terms[0], terms[1]);
    const auto [total, term] = terms;
    if (!is_term(term) || plan_.fates[total].shape != record.shape() ||
        plan_.fates[term].shape != record.shape())
      return false;
    last_terms_[record.first_result()] = &maker(term);
    inner.push_back(term);
    const Record* const earlier = is_term(total) ? &maker(total) : last_terms_[total];
    if (earlier == nullptr ||
        std::ranges::any_of(inner, [&](int64_t id) { return !makers_.has_one_use(id); }))
      return false;
    for (const int64_t id : inner) makers_.drop(id);
    const int32_t updated = sum_in_window(total, maker(term), maker(term).operands()[1]);
    // The zeros that are left out would have turned each -0 of the total into 0.
    const int32_t zero = add(graph::op::Constant{0}, {math_type(dtype), {}}, {});
    const int32_t cleaned = write(total, *earlier, sum_in_window(total, *earlier, zero));
    write(cleaned, maker(term), updated, &record);
    return true;
  }

  // `window` is an update, which gives the place and the shape.
  int32_t sum_in_window(int64_t total, const Record& window, int64_t more) {
    const Shape shape = plan_.fates[window.operands()[1]].shape;
    const DType wide = math_type(shape.dtype());
    const int32_t old = add(graph::op::DynamicSlice(), shape,
                            graph::joined({&total, 1}, window.operands().subspan(2)));
    return converted(add(graph::op::Elementwise{Primitive::kAdd}, shape.with(wide),
                         {converted(old, wide), converted(more, wide)}),
                     shape.dtype());
  }

  int32_t write(int64_t total, const Record& window, int64_t update,
                const Record* replaced = nullptr) {
    return add(graph::op::DynamicUpdateSlice(), window.shape(),
               graph::joined(std::array{total, update}, window.operands().subspan(2)), replaced);
  }

  int32_t converted(int64_t id, DType dtype) {
    const Shape shape = plan_.fates[id].shape;
    if (shape.dtype() == dtype) return static_cast<int32_t>(id);
    return add(graph::op::Elementwise{Primitive::kConvert}, shape.with(dtype), {id});
  }

  template <class Attributes>
  int32_t add(const Attributes& attributes, Shape shape, const graph::Ints& operands,
              const Record* replaced = nullptr) {
    return plan_.add_record(records_, Attributes::kOp, encoding::encode(attributes), shape,
                            operands, replaced);
  }

  std::span<const Record> given_;
  Plan& plan_;
  Makers makers_;
  // For a sum, the update that was its last term. Outside that one's window it has no -0.
  std::vector<const Record*> last_terms_;
  std::vector<Record> records_;
};

}  // namespace

std::vector<Record> with_sums_in_windows(std::vector<Record> records, Plan& plan) {
  if (std::ranges::none_of(records,
                           [&](const Record& each) { return updates_a_window(each, plan); }))
    return records;
  return Rewriter(records, plan).run();
}

}  // namespace lockstep::cpu::evaluator
