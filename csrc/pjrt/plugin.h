// The one door to a PJRT plugin's C API.
#pragma once

#include <pjrt_c_api.h>

#include <optional>
#include <stdexcept>
#include <string>

namespace lockstep::pjrt {

// A failure that the plugin reported, or a plugin that cannot be used.
class Error : public std::runtime_error {
 public:
  Error(PJRT_Error_Code code, const std::string& message)
      : std::runtime_error(message), code_(code) {}

  PJRT_Error_Code code() const { return code_; }

 private:
  PJRT_Error_Code code_;
};

// A copyable view of a plugin's function table. The library is never unloaded, because its
// threads outlive its clients.
class Plugin {
 public:
  template <class Args>
  using Function = PJRT_Error* (*PJRT_Api::*)(Args*);

  static Plugin load(const std::string& path);

  explicit Plugin(const PJRT_Api* api);

  // Returns `args` with its out fields filled in.
  template <class Args>
  Args call(Function<Args> function, Args args) const {
    require_entry(static_cast<const void*>(&(api_->*function)));
    args.struct_size = sizeof(Args);
    throw_if_failed((api_->*function)(&args));
    return args;
  }

  template <class Args>
  std::optional<Args> call_if_implemented(Function<Args> function, Args args) const {
    try {
      return call(function, args);
    } catch (const Error& error) {
      if (error.code() != PJRT_Error_Code_UNIMPLEMENTED) throw;
      return std::nullopt;
    }
  }

  // For destructors.
  template <class Args>
  void call_or_log(Function<Args> function, Args args) const noexcept {
    try {
      call(function, args);
    } catch (const std::exception& error) {
      log(error);
    }
  }

  // Takes ownership of `error`.
  void throw_if_failed(PJRT_Error* error) const;

  // Null if the plugin lacks it.
  const PJRT_Extension_Base* find_extension(PJRT_Extension_Type type) const;

 private:
  void check_stablehlo_version() const;
  void require_entry(const void* entry) const;
  static void log(const std::exception& error) noexcept;

  const PJRT_Api* api_;
};

}  // namespace lockstep::pjrt
