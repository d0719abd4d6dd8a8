// Attention a tile of scores at a time, which stays in the cache. A vector runs along the queries.
// So no sum crosses its lanes, and keys, values and scores are multiplied as they lie.

#include <cmath>

#include "cpu/kernels/simd/attention_mask.h"
#include "cpu/kernels/simd/random.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

using enum attention_operand::Place;
// The result after the gradients of the first three.
constexpr size_t kScores = 3;

// A number for each query of a tile.
using PerQuery = std::array<float, kSide>;

struct Target {
  float* at(int64_t row) const { return data + (row * stride); }
  Matrix read() const { return {data, stride}; }

  float* data;
  int64_t stride;
};

int64_t heads_of(const Array& array, bool are_inner) { return array.dims[are_inner ? 2 : 1]; }
int64_t length_of(const Array& array, bool are_inner) { return array.dims[are_inner ? 1 : 2]; }

Target rows_in(const Array& array, bool heads_are_inner, int64_t head, int64_t first) {
  const int64_t count = heads_of(array, heads_are_inner);
  const int64_t length = length_of(array, heads_are_inner);
  const int64_t row = heads_are_inner ? (((head / count * length) + first) * count) + (head % count)
                                      : (head * length) + first;
  return {reinterpret_cast<float*>(array.data) + (row * array.dims[3]),
          (heads_are_inner ? count : 1) * array.dims[3]};
}

// What all the heads of a call share.
struct Problem {
  Problem(const FloatCall& given, size_t place_of_mask)
      : call(given),
        kind(encoding::decode<AttentionParameters>(call.parameters)),
        heads(heads_of(call.operands[kQuery], kind.heads_are_inner)),
        queries(length_of(call.operands[kQuery], kind.heads_are_inner)),
        keys(length_of(call.operands[kKey], kind.key_heads_are_inner)),
        width(call.operands[kQuery].dims[3]),
        value_width(call.operands[kValue].dims[3]),
        sharing(heads / heads_of(call.operands[kKey], kind.key_heads_are_inner)),
        scale(*call.in(kScale)),
        kept(*call.in(kKept)),
        mask(call, place_of_mask < call.operands.size() ? &call.operands[place_of_mask] : nullptr,
             kind.is_causal, queries, keys) {}

  // Heads are numbered as the query's, through all samples.
  int64_t head_count() const { return call.operands[kQuery].dims[0] * heads; }
  bool is_worth_sharing() const {
    return call.task_count(head_count() * queries * keys * width / kTermsPerElement) > 1;
  }

  // A head's rows from `first` on, in an array that is laid out as the query is, or the key.
  Target query_rows(const Array& array, int64_t head, int64_t first) const {
    return rows_in(array, kind.heads_are_inner, head, first);
  }
  Target key_rows(const Array& array, int64_t head, int64_t first = 0) const {
    return rows_in(array, kind.key_heads_are_inner, head / sharing, first);
  }

  const FloatCall& call;
  AttentionParameters kind;
  int64_t heads, queries, keys, width, value_width, sharing;
  float scale, kept;
  AttentionMask mask;
};

void copy_scaled(Matrix from, int64_t rows, int64_t width, float scale, Target to) {
  for (int64_t row = 0; row < rows; ++row)
    along(width, [&](auto part) { part.put(to.at(row), part.get(from.at(row, 0)) * scale); });
}

void turn(Matrix from, int64_t rows, int64_t columns, Target to) {
  transpose(from.data, from.row_stride, rows, columns, [&](int64_t row) { return to.at(row); });
}

// One head's keys and values. Rows that lie far apart would share sets of the cache, so those are
// brought together if they will be read often.
struct Memory {
  Memory(const Problem& problem, int64_t head)
      : key(problem.key_rows(problem.call.operands[kKey], head).read()),
        value(problem.key_rows(problem.call.operands[kValue], head).read()) {
    if (key.row_stride == problem.width || problem.queries <= 2 * kSide) return;
    thread_local Scratch scratch;
    float* next = scratch.take(problem.keys * (problem.width + problem.value_width));
    for (const auto& [rows, width] :
         {std::pair(&key, problem.width), std::pair(&value, problem.value_width)}) {
      copy_scaled(*rows, problem.keys, width, 1, {next, width});
      *rows = {std::exchange(next, next + (problem.keys * width)), width};
    }
  }

  Matrix key;
  Matrix value;
};

// Up to kSide queries of one head. A thread may have one at a time.
class Block {
 public:
  Block(const Problem& problem, const Memory& memory, int64_t head, int64_t first)
      : problem_(problem),
        memory_(memory),
        head_(head),
        first_(first),
        count_(std::min(kSide, problem.queries - first)),
        number_((head * problem.queries) + first),
        matrix_(problem.mask.matrix_of(head / problem.heads, head % problem.heads)) {
    thread_local Scratch scratch;
    const int64_t widest = round_up(std::max(problem.width, problem.value_width), kLanes);
    float* next = scratch.take(kSide * ((5 * widest) + (3 * kSide)));
    const auto take = [&](int64_t rows, int64_t stride) {
      return Target{std::exchange(next, next + (rows * stride)), stride};
    };
    for (Target* each : {&weights_, &slopes_, &factors_}) *each = take(kSide, kSide);
    for (Target* each : {&query_columns_, &grad_columns_, &sums_}) *each = take(widest, kSide);
    for (Target* each : {&query_rows_, &grad_rows_}) *each = take(kSide, widest);
    copy_scaled(own(problem.call.operands[kQuery]).read(), count_, problem.width, problem.scale,
                query_rows_);
    turn(query_rows_.read(), count_, problem.width, query_columns_);
  }

  void attend() const {
    const int64_t width = problem_.value_width;
    PerQuery tops;
    tops.fill(-kInfinity);
    PerQuery totals{};
    std::fill_n(sums_.data, width * kSide, 0);
    for_each_tile([&](const Tile& tile) {
      for (int64_t lane = 0; lane < count_; lane += kLanes) weigh(tile, lane, tops, totals);
      if (draw_factors(tile))
        for_each_vector(tile, [&](int64_t at, int64_t /*lane*/) {
          store(weights_.data + at, load(weights_.data + at) * load(factors_.data + at));
        });
      add_to_sums(memory_.value, width, weights_, tile);
    });
    // A row that is masked throughout attends to nothing.
    for (int64_t i = 0; i < count_; ++i) {
      if (totals[i] == 0) tops[i] = 0, totals[i] = 1;
      problem_.call.out(1)[number_ + i] = tops[i] + std::log(totals[i]);
    }
    for (int64_t lane = 0; lane < count_; lane += kLanes)
      scale_sums(width, lane, 1 / load(&totals[lane]));
    turn(sums_.read(), width, count_, own(problem_.call.results[0]));
  }

  // Adds to the gradients of the key and the value.
  void attend_backward() const {
    const FloatCall& call = problem_.call;
    const int64_t width = problem_.width;
    const int64_t value_width = problem_.value_width;
    copy_scaled(own(call.operands[kGrad]).read(), count_, value_width, 1, grad_rows_);
    turn(grad_rows_.read(), count_, value_width, grad_columns_);
    const Target output = own(call.operands[kOutput]);
    PerQuery expected{};
    PerQuery log_totals{};
    for (int64_t i = 0; i < count_; ++i) {
      expected[i] = sum_along(value_width, [&](auto part) {
        return part.get(grad_rows_.at(i)) * part.get(output.at(i));
      });
      log_totals[i] = call.in(kLogTotal)[number_ + i];
    }
    const PerQuery corrections = corrections_for(log_totals);
    std::fill_n(sums_.data, width * kSide, 0);
    for_each_tile([&](const Tile& tile) {
      multiply_in_cache(memory_.value.from(tile.first_key, 0), grad_columns_.read(),
                        {tile.keys, value_width, count_}, slopes_.data, kSide);
      const bool drops = draw_factors(tile);
      for_each_vector(tile, [&, weights = weights_.data, slopes = slopes_.data,
                             factors = factors_.data](int64_t at, int64_t lane) {
        const Vector share =
            exp(load(weights + at) - load(&log_totals[lane])) * load(&corrections[lane]);
        const Vector factor = drops ? load(factors + at) : splat(1);
        store(slopes + at, share * ((load(slopes + at) * factor) - load(&expected[lane])));
        store(weights + at, share * factor);
      });
      if (call.results.size() > kScores) {
        turn(slopes_.read(), tile.keys, count_,
             {call.out(kScores) + (number_ * problem_.keys) + tile.first_key, problem_.keys});
      }
      const auto add_to = [&](const Array& gradient, Target scores, Target rows) {
        const Target out = problem_.key_rows(gradient, head_, tile.first_key);
        multiply_in_cache(scores.read(), rows.read(), {tile.keys, count_, gradient.dims[3]},
                          out.data, out.stride, true);
      };
      add_to(call.results[kValue], weights_, grad_rows_);
      add_to(call.results[kKey], slopes_, query_rows_);
      add_to_sums(memory_.key, width, slopes_, tile);
    });
    for (int64_t lane = 0; lane < count_; lane += kLanes)
      scale_sums(width, lane, splat(problem_.scale));
    turn(sums_.read(), width, count_, own(call.results[kQuery]));
  }

 private:
  Target own(const Array& array) const { return problem_.query_rows(array, head_, first_); }

  // Calls `visit` with each tile that is not hidden, once `weights_` has its scores.
  template <class Visit>
  void for_each_tile(const Visit& visit) const {
    for (int64_t key = 0; key < problem_.keys; key += kSide) {
      const Tile tile = problem_.mask.tile_at(matrix_, first_, key);
      if (tile.keys == 0) continue;
      multiply_in_cache(memory_.key.from(key, 0), query_columns_.read(),
                        {tile.keys, problem_.width, count_}, weights_.data, kSide);
      problem_.mask.apply(matrix_, tile, weights_.data);
      visit(tile);
    }
  }

  // Calls `visit` with a vector's place in the tile, and with its first query. Lanes beyond the
  // last query hold anything, and reach no result.
  template <class Visit>
  static void for_each_vector(Tile tile, const Visit& visit) {
    for (int64_t lane = 0; lane < tile.queries; lane += kLanes) {
      for (int64_t key = 0; key < tile.keys; ++key) visit((key * kSide) + lane, lane);
    }
  }

  // Turns a vector of queries' scores into weights, relative to the top score that each has met.
  void weigh(const Tile& tile, int64_t lane, PerQuery& tops, PerQuery& totals) const {
    float* const first = weights_.data + lane;
    float* const end = first + (tile.keys * kSide);
    const Vector earlier = load(&tops[lane]);
    Vector top = earlier;
    // This passes over NaN, which the subtraction meets again.
    for (const float* at = first; at != end; at += kSide) top = load(at) > top ? load(at) : top;
    const Vector origin = top == -kInfinity ? Vector{} : top;
    Vector total{};
    for (float* at = first; at != end; at += kSide) {
      const Vector weight = exp(load(at) - origin);
      store(at, weight);
      total += weight;
    }
    const Vector shrinking = exp(earlier - origin);
    store(&tops[lane], top);
    store(&totals[lane], (load(&totals[lane]) * shrinking) + total);
    scale_sums(problem_.value_width, lane, shrinking);
  }

  // What makes each query's weights sum to one. A small logarithm is exact enough without.
  PerQuery corrections_for(const PerQuery& log_totals) const {
    constexpr float kLarge = 32;
    PerQuery totals{};
    if (problem_.kind.normalises &&
        std::ranges::any_of(log_totals, [](float each) { return std::abs(each) > kLarge; })) {
      for_each_tile([&](const Tile& tile) {
        for_each_vector(tile, [&](int64_t at, int64_t lane) {
          store(&totals[lane],
                load(&totals[lane]) + exp(load(weights_.data + at) - load(&log_totals[lane])));
        });
      });
    }
    for (float& each : totals) each = each != 0 ? 1 / each : 1;
    return totals;
  }

  // Sets `factors_` to what dropout multiplies the weights by, if there is dropout.
  bool draw_factors(const Tile& tile) const {
    const float kept = problem_.kept;
    if (kept == 1) return false;
    for (int64_t key = 0; key < tile.keys; ++key) {
      draw_uniform(problem_.call.operands[kDraws], (number_ * problem_.keys) + tile.first_key + key,
                   std::span(factors_.at(key), round_up(count_, kLanes)), problem_.keys);
    }
    for_each_vector(tile, [&, factor = splat(1 / kept)](int64_t at, int64_t /*lane*/) {
      store(factors_.data + at, load(factors_.data + at) < kept ? factor : Vector{});
    });
    return true;
  }

  void add_to_sums(Matrix by_key, int64_t width, Target scores, const Tile& tile) const {
    multiply_in_cache(by_key.from(tile.first_key, 0).transposed(), scores.read(),
                      {width, tile.keys, count_}, sums_.data, kSide, true);
  }

  void scale_sums(int64_t width, int64_t lane, Vector factor) const {
    float* at = sums_.data + lane;
    for (; width > 0; --width, at += kSide) store(at, load(at) * factor);
  }

  const Problem& problem_;
  const Memory& memory_;
  int64_t head_, first_, count_;
  // Of the first query, among those of all heads.
  int64_t number_;
  int64_t matrix_;
  // As [key, query].
  Target weights_{}, slopes_{}, factors_{};
  // As [feature, query]. The sums are the output's, or the query's gradient's.
  Target query_columns_{}, grad_columns_{}, sums_{};
  // As [query, feature]. The query has been scaled.
  Target query_rows_{}, grad_rows_{};
};

}  // namespace

void attention(const FloatCall& call) {
  const Problem problem(call, kPlaceOfMask);
  call.for_each(problem.head_count(), problem.is_worth_sharing(), [&](int64_t head) {
    const Memory memory(problem, head);
    for (int64_t first = 0; first < problem.queries; first += kSide)
      Block(problem, memory, head, first).attend();
  });
}

// The heads that share a key are one task, since they add to its gradient.
void attention_backward(const FloatCall& call) {
  const Problem problem(call, kPlaceOfMaskInBackward);
  const int64_t sharing = problem.sharing;
  call.for_each(problem.head_count() / sharing, problem.is_worth_sharing(), [&](int64_t task) {
    for (const Array& gradient : call.results.subspan(kKey, 2)) {
      const Target rows = problem.key_rows(gradient, task * sharing);
      for (int64_t key = 0; key < problem.keys; ++key)
        along(gradient.dims[3], [&](auto part) { part.put(rows.at(key), Vector{}); });
    }
    const int64_t scores = sharing * problem.queries * problem.keys;
    if (call.results.size() > kScores) std::fill_n(call.out(kScores) + (task * scores), scores, 0);
    const Memory memory(problem, task * sharing);
    for (int64_t head = task * sharing; head < (task + 1) * sharing; ++head) {
      for (int64_t first = 0; first < problem.queries; first += kSide)
        Block(problem, memory, head, first).attend_backward();
    }
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
