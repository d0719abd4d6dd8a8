// An attention mask in tiles, most of which hide all of their keys or change nothing.
#pragma once

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/matmul.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// A tile has up to this many queries and keys. Its scores are [key, query], in rows of this length.
inline constexpr int64_t kSide = 64;

struct Tile {
  int64_t first_query, queries, first_key, keys;
  // Whether the mask adds anything to these scores.
  bool is_masked = false;
};

class AttentionMask {
 public:
  // `mask` is null if there is none.
  AttentionMask(const FloatCall& call, const Array* mask, bool is_causal, int64_t queries,
                int64_t keys);

  // The number of the matrix that a head has.
  int64_t matrix_of(int64_t sample, int64_t head) const;

  // Leaves out the last keys if none of the queries sees them, and those may be all.
  Tile tile_at(int64_t matrix, int64_t first_query, int64_t first_key) const;

  void apply(int64_t matrix, const Tile& tile, float* scores) const;

  bool differs_between_heads() const { return mask_ != nullptr && mask_->dims[1] > 1; }
  // From the first tile that is not hidden to the last key that is not.
  std::pair<int64_t, int64_t> keys_of_lone_query(int64_t matrix) const;
  // From that key on. Null if there is no mask.
  const float* first_row(int64_t matrix, int64_t first_key) const;

 private:
  Matrix numbers_at(int64_t matrix, const Tile& tile) const;
  Tile whole_tile(int64_t first_query, int64_t first_key) const;

  const Array* mask_;
  bool is_causal_;
  int64_t queries_;
  int64_t keys_;
  struct Survey {
    uint8_t keys;
    bool is_masked;
  };
  // For each tile of the mask itself, which many heads may share.
  std::vector<Survey> surveys_;
};

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
