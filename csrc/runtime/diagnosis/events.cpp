#include "runtime/diagnosis/events.h"

#include <utility>

namespace lockstep::runtime::events {
namespace {

// Never freed, since it holds an object of Python's.
std::function<void(const Event&)>* listener = nullptr;
constinit thread_local const char* read_cause = kRead;

}  // namespace

std::atomic<int> explaining{0};

void set_listener(std::function<void(const Event&)> given) {
  listener = new auto(std::move(given));
}

void tell(const Event& event) {
  if (listener != nullptr) (*listener)(event);
}

ReadingFor::ReadingFor(const char* cause) : outer_(std::exchange(read_cause, cause)) {}

ReadingFor::~ReadingFor() { read_cause = outer_; }

const char* ReadingFor::cause() { return read_cause; }

}  // namespace lockstep::runtime::events
