#include "runtime/diagnosis/usage.h"

#include <array>
#include <atomic>
#include <utility>

#include "runtime/device.h"

namespace lockstep::runtime::usage {
namespace {

struct Tally {
  std::atomic<int64_t> held;
  std::atomic<int64_t> peak;
};

std::array<Tally, kMostDevices> tallies;

}  // namespace

void Share::claim(int device, int64_t bytes) {
  device_ = device;
  if (bytes != bytes_) tallies.at(device).held += bytes - std::exchange(bytes_, bytes);
}

void note_run(int device, int64_t needed_bytes) {
  Tally& tally = tallies.at(device);
  const int64_t now = tally.held + needed_bytes;
  if (now > tally.peak) tally.peak = now;
}

int64_t held(int device) { return tallies.at(device).held; }

int64_t peak(int device) {
  note_run(device, 0);
  return tallies.at(device).peak;
}

void reset_peak(int device) { tallies.at(device).peak = held(device); }

}  // namespace lockstep::runtime::usage
