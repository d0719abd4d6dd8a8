#include "cpu/kernels/simd/attention_mask.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

AttentionMask::AttentionMask(const FloatCall& call, const Array* mask, bool is_causal,
                             int64_t queries, int64_t keys)
    : mask_(mask), is_causal_(is_causal), queries_(queries), keys_(keys) {
  if (mask == nullptr) return;
  const int64_t rows = mask->dims[2];
  const int64_t down = parts(rows, kSide);
  const int64_t across = parts(keys, kSide);
  surveys_.resize(mask->dims[0] * mask->dims[1] * down * across);
  call.for_each_row(std::ssize(surveys_), std::min(rows, kSide) * kSide, [&](int64_t index) {
    const Tile tile = whole_tile(index / across % down * kSide, index % across * kSide);
    const Matrix numbers = numbers_at(index / across / down, tile);
    std::array<int32_t, kSide> is_seen{};
    std::array<int32_t, kSide> adds{};
    for (int64_t row = 0; row < std::min(rows, tile.queries); ++row) {
      const float* const added = numbers.at(row, 0);
      for (int64_t key = 0; key < tile.keys; ++key) {
        is_seen[key] |= added[key] != -kInfinity ? 1 : 0;
        adds[key] |= added[key] != 0 ? 1 : 0;
      }
    }
    int64_t seen = tile.keys;
    while (seen > 0 && is_seen[seen - 1] == 0) --seen;
    surveys_[index] = {static_cast<uint8_t>(seen),
                       std::count(adds.begin(), adds.begin() + seen, 1) > 0};
  });
}

int64_t AttentionMask::matrix_of(int64_t sample, int64_t head) const {
  if (mask_ == nullptr) return 0;
  return (sample % mask_->dims[0] * mask_->dims[1]) + (head % mask_->dims[1]);
}

Tile AttentionMask::tile_at(int64_t matrix, int64_t first_query, int64_t first_key) const {
  Tile tile = whole_tile(first_query, first_key);
  if (mask_ != nullptr) {
    const int64_t down = parts(mask_->dims[2], kSide);
    const int64_t row = (matrix * down) + (first_query / kSide % down);
    const Survey survey = surveys_[(row * parts(keys_, kSide)) + (first_key / kSide)];
    tile.keys = survey.keys;
    tile.is_masked = survey.is_masked;
  }
  if (is_causal_) tile.keys = std::clamp(first_query + tile.queries - first_key, {}, tile.keys);
  return tile;
}

void AttentionMask::apply(int64_t matrix, const Tile& tile, float* scores) const {
  if (tile.is_masked) {
    const Matrix numbers = numbers_at(matrix, tile);
    thread_local Scratch scratch;
    float* const turned = scratch.take(kSide * kSide);
    const bool is_by_key = numbers.row_stride == 0;
    if (!is_by_key) {
      transpose(numbers.data, numbers.row_stride, tile.queries, tile.keys,
                [&](int64_t key) { return turned + (key * kSide); });
    }
    for (int64_t key = 0; key < tile.keys; ++key) {
      for (int64_t i = key * kSide; i < (key * kSide) + tile.queries; i += kLanes)
        store(scores + i,
              load(scores + i) + (is_by_key ? splat(numbers.data[key]) : load(turned + i)));
    }
  }
  if (!is_causal_ || tile.first_key != tile.first_query) return;
  for (int64_t key = 1; key < tile.keys; ++key)
    along(key, [&](auto part) { part.put(scores + (key * kSide), splat(-kInfinity)); });
}

std::pair<int64_t, int64_t> AttentionMask::keys_of_lone_query(int64_t matrix) const {
  std::pair<int64_t, int64_t> seen;
  for (int64_t key = 0; key < keys_; key += kSide) {
    if (const int64_t count = tile_at(matrix, 0, key).keys; count > 0)
      seen = {seen.second > 0 ? seen.first : key, key + count};
  }
  return seen;
}

const float* AttentionMask::first_row(int64_t matrix, int64_t first_key) const {
  return mask_ != nullptr ? numbers_at(matrix, whole_tile(0, first_key)).data : nullptr;
}

Matrix AttentionMask::numbers_at(int64_t matrix, const Tile& tile) const {
  const int64_t rows = mask_->dims[2];
  const Matrix whole{reinterpret_cast<const float*>(mask_->data) + (matrix * rows * keys_),
                     rows == 1 ? 0 : keys_};
  return whole.from(tile.first_query, tile.first_key);
}

Tile AttentionMask::whole_tile(int64_t first_query, int64_t first_key) const {
  return {first_query, std::min(kSide, queries_ - first_query), first_key,
          std::min(kSide, keys_ - first_key)};
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
