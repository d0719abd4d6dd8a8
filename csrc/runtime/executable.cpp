#include "runtime/executable.h"

#include <stdexcept>

namespace lockstep::runtime {

std::exception_ptr verdict_of(const graph::op::Check& check, int64_t least, int64_t greatest) {
  if (least >= check.lowest && greatest <= check.highest) return nullptr;
  const std::string text = check.text;
  const std::string advice =
      ". Ops on xla tensors run later than they are called, so look before this line.";
  if (!check.is_of_indices) return std::make_exception_ptr(std::runtime_error(text + advice));
  return std::make_exception_ptr(std::out_of_range(
      text + ": index " + std::to_string(least < check.lowest ? least : greatest) +
      " is out of bounds for a dimension of size " + std::to_string(check.highest + 1) + advice));
}

}  // namespace lockstep::runtime
