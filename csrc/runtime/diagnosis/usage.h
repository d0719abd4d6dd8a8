// How much of a device's memory its values hold, whether or not the plugin can say.
#pragma once

#include <cstdint>

namespace lockstep::runtime::usage {

// Counts a value's bytes for as long as it lives.
class Share {
 public:
  Share() = default;
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  ~Share() { claim(device_, 0); }

  void claim(int device, int64_t bytes);

 private:
  int device_ = 0;
  int64_t bytes_ = 0;
};

// Raises the peak by what a program needs while it runs.
void note_run(int device, int64_t needed_bytes);

int64_t held(int device);
int64_t peak(int device);
void reset_peak(int device);

}  // namespace lockstep::runtime::usage
