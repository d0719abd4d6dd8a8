// A plugin ends the process when it cannot parse its flags.
#pragma once

#include <optional>
#include <string>

namespace lockstep::pjrt {

// Starts the plugin in a forked child. If that ends the child, returns what it printed. Call it
// before this process has loaded the plugin.
std::optional<std::string> rehearse_start(const std::string& plugin_path);

}  // namespace lockstep::pjrt
