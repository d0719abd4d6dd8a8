// The store through which the clients of a job's processes find each other.
#pragma once

#include <pjrt_c_api.h>

#include <functional>
#include <optional>
#include <string>

namespace lockstep::pjrt {

// Both are thread-safe and return at once.
struct KeyValueStore {
  // Sets the callbacks, which refer to this object.
  void serve(PJRT_Client_Create_Args& args);

  std::function<std::optional<std::string>(const std::string& key)> try_get;
  std::function<void(const std::string& key, const std::string& value)> put;
};

}  // namespace lockstep::pjrt
