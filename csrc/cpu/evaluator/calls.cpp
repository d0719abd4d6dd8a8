#include "cpu/evaluator/calls.h"

#include <algorithm>

#include "cpu/evaluator/elementwise.h"
#include "cpu/evaluator/integer_sort.h"
#include "cpu/kernels/denormals.h"
#include "cpu/kernels/vectorised.h"

namespace lockstep::cpu::evaluator {
namespace {

using PlainArrays = std::vector<kernels::Array, graph::Recycler<kernels::Array>>;

class ProcessorCaller final : public kernels::Caller {
 public:
  explicit ProcessorCaller(const Processor& processor) : processor_(processor) {}

  // Kernels flush denormals in compiled programs too, so both tiers get the same bits from them.
  std::future<void> call(std::string_view target, std::span<const kernels::Array> operands,
                         std::span<const kernels::Array> results, IntSpan parameters) {
    const kernels::DenormalsScope scope(kernels::Denormals::kFlushed);
    processor_.kernel(target)({operands, results, parameters, *this});
    return std::move(completion_);
  }

  int64_t thread_count() const override { return processor_.thread_count(); }
  int64_t grain() const override { return Processor::grain(); }

  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) const override {
    processor_.parallel_for(count, task);
  }

  Completion defer() const override {
    const auto promise = std::make_shared<std::promise<void>>();
    completion_ = promise->get_future();
    return [promise](const char* failure) {
      if (failure == nullptr) {
        promise->set_value();
      } else {
        promise->set_exception(std::make_exception_ptr(std::runtime_error(failure)));
      }
    };
  }

 private:
  const Processor& processor_;
  mutable std::future<void> completion_;
};

PlainArrays plain(std::span<const Strided> arrays) {
  PlainArrays result(arrays.size());
  std::ranges::transform(arrays, result.begin(), &Strided::array);
  return result;
}

Arrays allocate_results(const graph::Record& record, Arrays results = {}) {
  for (auto i = static_cast<int32_t>(results.size()); i < record.result_count(); ++i) {
    const graph::Shape shape = record.shape(i);
    results.push_back(shape.dtype() == DType::kToken
                          ? Strided()
                          : Strided::allocate(shape.dtype(), shape.dims()));
  }
  return results;
}

// A query, a key and a value that were cut from one product lie as [batch, position, 3, head,
// feature]. Their gradients will be joined so, and are written there. Nothing for other operands.
Arrays gradients_side_by_side(const graph::Record& record, const Arrays& operands) {
  constexpr int32_t kCount = 3;
  const IntSpan dims = record.shape().dims();
  const int64_t width = dims[2] * dims[3];
  const Words strides{dims[1] * kCount * width, kCount * width, dims[3], 1};
  for (int32_t i = 0; i < kCount; ++i) {
    if (operands[i].strides != strides || record.shape(i) != record.shape()) return {};
  }
  const std::array size{kCount * record.shape().size()};
  Strided part = Strided::allocate(record.shape().dtype(), size);
  part.dims = dims;
  part.strides = strides;
  Arrays gradients;
  for (; gradients.size() < kCount; part.offset += width) gradients.push_back(part);
  return gradients;
}

// The library's bits may depend on strides and alignment, which depend on where a graph was cut.
Strided for_library(const Processor& processor, Strided x) {
  constexpr uintptr_t kAlignment = 64;
  x = row_major(processor, std::move(x));
  if (x.size() == 1 || reinterpret_cast<uintptr_t>(x.data()) % kAlignment == 0) return x;
  return writable(processor, std::move(x));
}

// The library treats the end of a run in another way, so its threads must not choose where that is.
void apply_in_pieces(const Processor& processor, graph::Primitive primitive,
                     std::span<const Strided> operands, const Strided& result) {
  constexpr int64_t kPiece = 1 << 14;
  const int64_t size = result.size();
  processor.for_each_share(
      (size + kPiece - 1) / kPiece, 2 * size, [&](int64_t first, int64_t last) {
        for (int64_t start = first * kPiece; start < last * kPiece; start += kPiece) {
          const int64_t length = std::min(kPiece, size - start);
          const auto piece_of = [&](const Strided& x) {
            return x.dims.empty()
                       ? x.array()
                       : kernels::Array{
                             x.data() + (start * byte_size(x.dtype)), x.dtype, {&length, 1}};
          };
          PlainArrays pieces(operands.size());
          std::ranges::transform(operands, pieces.begin(), piece_of);
          processor.library->elementwise(primitive, pieces, piece_of(result));
        }
      });
}

// One side of a product, as a batch of matrices.
class Factor {
 public:
  Factor(const Processor& processor, Strided x, int64_t batch_rank, int64_t contracted,
         bool has_depth_last) {
    Words order = row_major_order(x.dims.size());
    order.erase(order.begin() + contracted);
    order.insert(has_depth_last ? order.end() : order.begin() + batch_rank, contracted);
    Words sizes(order.size());
    std::ranges::transform(order, sizes.begin(), [&](int64_t dim) { return x.dims[dim]; });
    dims_.assign(sizes.begin(), sizes.begin() + batch_rank);
    const int64_t depth = x.dims[contracted];
    const int64_t length = x.size() / graph::product(dims_) / depth;
    dims_.insert(dims_.end(), {has_depth_last ? length : depth, has_depth_last ? depth : length});
    matrices = reshape(processor, transpose(std::move(x), sizes, order), dims_);
  }

  // As the kernel wants them: one of the last two strides is 1.
  void make_rows_or_columns_dense(const Processor& processor) {
    const auto sizes = IntSpan(dims_).last(2);
    const auto strides = std::span(matrices.strides).last(2);
    if (!matrices.is_counter()) {
      if (sizes[1] > 1 && strides[1] == 1) return;
      if (sizes[0] > 1 && strides[0] == 1) {
        if (sizes[1] == 1) strides[1] = sizes[0];
        return;
      }
    }
    matrices = row_major(processor, std::move(matrices));
    matrices.strides.back() = 1;
  }

  Strided matrices;

 private:
  Words dims_;
};

}  // namespace

Strided dot(const Processor& processor, Strided left, Strided right, const graph::op::Dot& how,
            graph::Shape shape) {
  Strided result = Strided::allocate(shape.dtype(), shape.dims());
  const auto [batch_rank, left_dim, right_dim, precision] = how;
  const int64_t depth = left.dims[left_dim];
  const int64_t count = graph::product(left.dims.first(batch_rank));
  const std::array sizes{count, left.size() / count / depth, right.size() / count / depth};
  if (shape.dtype() == DType::kF32) {
    Words dims(left.dims.begin(), left.dims.begin() + batch_rank);
    dims.insert(dims.end(), {sizes[1], sizes[2]});
    Factor a(processor, std::move(left), batch_rank, left_dim, true);
    Factor b(processor, std::move(right), batch_rank, right_dim, false);
    a.make_rows_or_columns_dense(processor);
    b.make_rows_or_columns_dense(processor);
    const kernels::Array out{result.data(), result.dtype, dims};
    ProcessorCaller(processor).call(
        kernels::kMatmul, std::array{a.matrices.array(), b.matrices.array()}, {&out, 1},
        kernels::MatmulParameters{depth, a.matrices.strides, b.matrices.strides}.encode());
    return result;
  }
  const graph::op::Dot flat{1, left_dim == batch_rank ? 1 : 2, right_dim == batch_rank ? 1 : 2};
  Factor a(processor, std::move(left), batch_rank, left_dim, flat.left_dim == 2);
  Factor b(processor, std::move(right), batch_rank, right_dim, flat.right_dim == 2);
  std::array<std::array<int64_t, 3>, 2> dims;
  const auto flatten = [&](Factor& factor, std::array<int64_t, 3>& three) {
    const IntSpan own = factor.matrices.dims.last(2);
    three = {count, own[0], own[1]};
    factor.matrices = for_library(processor, std::move(factor.matrices));
    return kernels::Array{factor.matrices.data(), result.dtype, three};
  };
  processor.library->multiply(flatten(a, dims[0]), flatten(b, dims[1]), flat,
                              {result.data(), result.dtype, sizes});
  return result;
}

Arrays call_library(const Processor& processor, const graph::Record& record, Arrays& operands) {
  // The second is the numbering that the library makes for itself.
  if (record.op() == graph::Op::kSort) operands.pop_back();
  for (Strided& operand : operands) operand = for_library(processor, std::move(operand));
  Arrays results = allocate_results(record);
  const Library& library = *processor.library;
  if (record.op() == graph::Op::kSort && !is_float(operands[0].dtype)) {
    sort_integers(processor, operands[0].array(), record.as<graph::op::Sort>(), results[0].array(),
                  results[1].array());
  } else if (record.op() == graph::Op::kSort) {
    library.sort(operands[0].array(), record.as<graph::op::Sort>(), results[0].array(),
                 results[1].array());
  } else if (record.op() == graph::Op::kFft) {
    library.fft(operands[0].array(), results[0].array());
  } else {
    apply_in_pieces(processor, record.as<graph::op::Elementwise>().primitive, operands, results[0]);
  }
  return results;
}

CalledKernel call_kernel(const Processor& processor, const graph::Record& record, Arrays& operands,
                         bool has_other_work) {
  const auto [target, in_place, given] = record.as<graph::op::CustomCall>();
  PlainArrays arrays(operands.size());
  for (int64_t i = 0; i < std::ssize(operands); ++i) {
    Strided& x = operands[i];
    const bool stays = x.dims.size() == 4 && x.strides.back() == 1 && !x.is_counter() &&
                       kernels::takes_strides(target, i);
    if (!stays && x.dtype != DType::kToken)
      x = (i < in_place ? writable : row_major)(processor, std::move(x));
    arrays[i] = stays ? kernels::Array{x.data(), x.dtype, x.dims, x.strides} : x.array();
  }
  Arrays reused(operands.begin(), operands.begin() + in_place);
  if (kernels::may_overwrite_operand(target)) {
    const auto spare = std::ranges::find_if(operands, [&](const Strided& x) {
      return x.is_spare() && std::ranges::equal(x.dims, record.shape().dims());
    });
    if (spare != operands.end()) reused.push_back(*spare);
  }
  const bool has_strided_results = target == std::string_view(kernels::kAttentionBackward);
  if (has_strided_results) reused = gradients_side_by_side(record, operands);
  Arrays results = allocate_results(record, std::move(reused));
  PlainArrays outputs = plain(results);
  for (size_t i = 0; has_strided_results && i < results.size(); ++i)
    outputs[i].strides = results[i].strides;
  Words parameters(given.begin(), given.end());
  if (record.has_effect()) parameters.push_back(has_other_work ? 1 : 0);
  std::future<void> completion =
      ProcessorCaller(processor).call(target, arrays, outputs, parameters);
  return {std::move(results), std::move(completion)};
}

}  // namespace lockstep::cpu::evaluator
