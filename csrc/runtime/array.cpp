#include "runtime/array.h"

namespace lockstep::runtime {
namespace {

std::atomic<bool> abandoned{false};

}  // namespace

void Failure::raise() {
  raised = true;
  std::rethrow_exception(error);
}

std::string Failure::message() const {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& caught) {
    return caught.what();
  }
}

Array::~Array() {
  if (abandoned) memory.abandon();
}

void abandon_arrays() { abandoned = true; }

}  // namespace lockstep::runtime
