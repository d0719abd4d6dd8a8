// Attention a tile of scores at a time, which stays in the cache. A vector runs along the queries.
// So no sum crosses its lanes, and keys, values and scores are multiplied as they lie.

#include <cmath>

#include "cpu/kernels/simd/attention_problem.h"
#include "cpu/kernels/simd/lone_query.h"
#include "cpu/kernels/simd/pairs.h"
#include "cpu/kernels/simd/random.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

using enum attention_operand::Place;
// The result after the gradients of the first three.
constexpr size_t kScores = 3;

// A number for each query of a tile.
using PerQuery = std::array<float, kSide>;

Matrix copy_scaled(Matrix from, int64_t rows, int64_t width, float scale, Target to) {
  for (int64_t row = 0; row < rows; ++row)
    along(width, [&](auto part) { part.put(to.at(row), part.get(from.at(row, 0)) * scale); });
  return to.read();
}

void turn(Matrix from, int64_t rows, int64_t columns, Target to) {
  transpose(from.data, from.row_stride, rows, columns, [&](int64_t row) { return to.at(row); });
}

// Hands out parts of a thread's scratch memory.
class Rooms {
 public:
  Rooms(Scratch& scratch, int64_t size) : next_(scratch.take(size)) {}
  Target take(int64_t rows, int64_t stride) {
    return {std::exchange(next_, next_ + (rows * stride)), stride};
  }

 private:
  float* next_;
};

// One head's keys and values, as terms of sums over the features and of sums over the keys.
template <class Terms>
struct Memory {
  struct Arranged {
    Matrix for_features, for_keys;
  };

  Memory(const Problem& problem, int64_t head) {
    thread_local Scratch scratch;
    const int64_t rows = round_up(problem.keys, Terms::kNumbers);
    // Rows that lie far apart would share sets of the cache, so those are brought together if they
    // will be read often.
    const bool are_apart =
        problem.key_rows(problem.call.operands[kKey], head).stride > problem.width;
    const bool copies = Terms::kNumbers > 1 || (are_apart && problem.queries > 2 * kSide);
    Rooms rooms(scratch, copies ? 2 * rows * problem.widest : 0);
    for (const auto& [arranged, place] : {std::pair(&key, kKey), std::pair(&value, kValue)}) {
      const Array& array = problem.call.operands[place];
      const int64_t width = array.dims[3];
      auto given = problem.key_rows(array, head).template read<typename Terms::Element>();
      if constexpr (Terms::kNumbers > 1) {
        *arranged = {
            Terms::along_rows(given, problem.keys, width, rooms.take(rows, problem.widest / 2)),
            Terms::down_columns(given, problem.keys, width, rooms.take(rows / 2, problem.widest))};
      } else {
        if (copies) given = copy_scaled(given, problem.keys, width, 1, rooms.take(rows, width));
        *arranged = {given, given};
      }
    }
  }

  Arranged key, value;
};

// Up to kSide queries of one head. A thread may have one at a time.
template <class Terms>
class Block {
 public:
  Block(const Problem& problem, const Memory<Terms>& memory, int64_t head, int64_t first)
      : problem_(problem),
        memory_(memory),
        head_(head),
        first_(first),
        count_(std::min(kSide, problem.queries - first)),
        number_((head * problem.queries) + first),
        matrix_(problem.mask.matrix_of(head / problem.heads, head % problem.heads)),
        wanted_(problem.wanted_after(head, first)) {
    thread_local Scratch scratch;
    Rooms rooms(scratch, kSide * ((5 * problem.widest) + (4 * kSide)));
    for (Target* each : {&weights_, &slopes_, &factors_, &arranged_scores_})
      *each = rooms.take(kSide, kSide);
    for (Target* each : {&query_columns_, &grad_columns_, &sums_})
      *each = rooms.take(problem.widest, kSide);
    for (Target* each : {&query_rows_, &grad_rows_}) *each = rooms.take(kSide, problem.widest);
    arrange(kQuery, problem.scale, query_rows_, query_columns_);
  }

  // A query in bfloat16 would be rounded again if it were scaled. So the scores are, and in the end
  // the key's gradient.
  static constexpr bool kScalesQuery = Terms::kNumbers == 1;

  void attend() {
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
    turn(sums_.read(), width, count_, own(problem_.call.results[0]).target());
  }

  // Adds to the gradients of the key and the value.
  void attend_backward() {
    const FloatCall& call = problem_.call;
    const int64_t width = problem_.width;
    const int64_t value_width = problem_.value_width;
    arrange(kGrad, 1, grad_rows_, grad_columns_);
    const auto grad = given(kGrad);
    const auto output = given(kOutput);
    if constexpr (Terms::kNumbers > 1) {
      Terms::down_columns(given(kQuery), count_, width, query_rows_);
      Terms::down_columns(grad, count_, value_width, grad_rows_);
    }
    PerQuery expected{};
    PerQuery log_totals{};
    for (int64_t i = 0; i < count_; ++i) {
      expected[i] = sum_along(value_width, [&](auto part) {
        return terms_at(part, grad.at(i, 0)) * terms_at(part, output.at(i, 0));
      });
      log_totals[i] = call.in(kLogTotal)[number_ + i];
    }
    const PerQuery corrections = corrections_for(log_totals);
    std::fill_n(sums_.data, width * kSide, 0);
    for_each_tile([&](const Tile& tile) {
      multiply(memory_.value.for_features.from(tile.first_key, 0), grad_columns_.read(),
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
        const Target out = problem_.key_rows(gradient, head_, tile.first_key).target();
        multiply(Terms::along_rows(scores.read(), tile.keys, count_, arranged_scores_), rows.read(),
                 {tile.keys, count_, gradient.dims[3]}, out.data, out.stride, true);
      };
      add_to(call.results[kValue], weights_, grad_rows_);
      add_to(call.results[kKey], slopes_, query_rows_);
      add_to_sums(memory_.key, width, slopes_, tile);
    });
    for (int64_t lane = 0; lane < count_; lane += kLanes)
      scale_sums(width, lane, splat(problem_.scale));
    turn(sums_.read(), width, count_, own(call.results[kQuery]).target());
  }

 private:
  using Element = Terms::Element;

  HeadRows own(const Array& array) const { return problem_.query_rows(array, head_, first_); }
  MatrixOf<Element> given(size_t place) const {
    return own(problem_.call.operands[place]).template read<Element>();
  }

  // Both get the block's rows of an operand, as terms of sums over the features.
  void arrange(size_t place, float scale, Target rows, Target columns) const {
    const int64_t width = problem_.call.operands[place].dims[3];
    if constexpr (kScalesQuery) {
      copy_scaled(given(place), count_, width, scale, rows);
    } else {
      Terms::along_rows(given(place), count_, width, rows);
    }
    turn(rows.read(), count_, parts(width, Terms::kNumbers), columns);
  }

  void multiply(Matrix left, Matrix right, Sizes sizes, float* out, int64_t out_stride,
                bool accumulate = false) {
    if (fetched_ < wanted_.size()) {
      fetched_meanwhile().left = wanted_[fetched_++].spread_over(
          turns_in(sizes.rows, parts(sizes.depth, Terms::kNumbers), sizes.columns));
    }
    multiply_in_cache<Terms>(left, right, sizes, out, out_stride, accumulate);
  }

  // Calls `visit` with each tile that is not hidden, once `weights_` has its scores.
  template <class Visit>
  void for_each_tile(const Visit& visit) {
    for (int64_t key = 0; key < problem_.keys; key += kSide) {
      const Tile tile = problem_.mask.tile_at(matrix_, first_, key);
      if (tile.keys == 0) continue;
      multiply(memory_.key.for_features.from(key, 0), query_columns_.read(),
               {tile.keys, problem_.width, count_}, weights_.data, kSide);
      if (!kScalesQuery) copy_scaled(weights_.read(), tile.keys, kSide, problem_.scale, weights_);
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
  PerQuery corrections_for(const PerQuery& log_totals) {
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

  void add_to_sums(const Memory<Terms>::Arranged& rows, int64_t width, Target scores,
                   const Tile& tile) {
    multiply(rows.for_keys.from(tile.first_key / Terms::kNumbers, 0).transposed(),
             Terms::down_columns(scores.read(), tile.keys, count_, arranged_scores_),
             {width, tile.keys, count_}, sums_.data, kSide, true);
  }

  void scale_sums(int64_t width, int64_t lane, Vector factor) const {
    float* at = sums_.data + lane;
    for (; width > 0; --width, at += kSide) store(at, load(at) * factor);
  }

  const Problem& problem_;
  const Memory<Terms>& memory_;
  int64_t head_, first_, count_;
  // Of the first query, among those of all heads.
  int64_t number_;
  int64_t matrix_;
  // Each product fetches one.
  std::vector<Lookahead> wanted_;
  size_t fetched_ = 0;
  // As [key, query].
  Target weights_{}, slopes_{}, factors_{}, arranged_scores_{};
  // As [feature, query]. The sums are the output's, or the query's gradient's.
  Target query_columns_{}, grad_columns_{}, sums_{};
  // As [query, feature].
  Target query_rows_{}, grad_rows_{};
};

template <class Terms>
void attend(const Problem& problem) {
  problem.call.for_each(problem.head_count(), problem.is_worth_sharing(), [&](int64_t head) {
    const Memory<Terms> memory(problem, head);
    for (int64_t first = 0; first < problem.queries; first += kSide)
      Block(problem, memory, head, first).attend();
  });
}

// The heads that add to one head of the key's gradient are one task.
template <class Terms>
void attend_backward(const Problem& problem) {
  const FloatCall& call = problem.call;
  const int64_t sharing = problem.sharing_of(call.results[kKey]);
  call.for_each(problem.head_count() / sharing, problem.is_worth_sharing(), [&](int64_t task) {
    for (const Array& gradient : call.results.subspan(kKey, 2)) {
      const Target rows = problem.key_rows(gradient, task * sharing).target();
      for (int64_t key = 0; key < problem.keys; ++key)
        along(gradient.dims[3], [&](auto part) { part.put(rows.at(key), Vector{}); });
    }
    const int64_t scores = sharing * problem.queries * problem.keys;
    if (call.results.size() > kScores) std::fill_n(call.out(kScores) + (task * scores), scores, 0);
    const Memory<Terms> memory(problem, task * sharing);
    for (int64_t head = task * sharing; head < (task + 1) * sharing; ++head) {
      for (int64_t first = 0; first < problem.queries; first += kSide)
        Block(problem, memory, head, first).attend_backward();
    }
    if (Block<Terms>::kScalesQuery) return;
    const Target rows = problem.key_rows(call.results[kKey], task * sharing).target();
    copy_scaled(rows.read(), problem.keys, problem.width, problem.scale, rows);
  });
}

template <class Visit>
void with_terms([[maybe_unused]] const FloatCall& call, const Visit& visit) {
#if LOCKSTEP_LANES == 16
  if (call.operands[kQuery].dtype == graph::DType::kBF16) return visit(Pairs());
#endif
  visit(Floats());
}

}  // namespace

void attention(const FloatCall& call) {
  const Problem problem(call, kPlaceOfMask);
  if (problem.queries == 1 && problem.kept == 1 &&
      call.operands[kQuery].dtype == graph::DType::kF32) {
    attend_with_lone_queries(problem);
    return;
  }
  with_terms(call, [&]<class Terms>(Terms) { attend<Terms>(problem); });
}

void attention_backward(const FloatCall& call) {
  with_terms(call, [&]<class Terms>(Terms) {
    attend_backward<Terms>(Problem(call, kPlaceOfMaskInBackward));
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
