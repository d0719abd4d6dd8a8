#include "transport/placement.h"

#include <algorithm>
#include <set>

namespace lockstep::transport {

size_t Placement::host_of(int other) const {
  return std::ranges::upper_bound(host_starts, other) - host_starts.begin() - 1;
}

std::string Placement::whereabouts(const std::vector<int>& ranks) const {
  constexpr size_t kShown = 4;
  std::set<size_t> hosts;
  std::string names;
  for (const int other : ranks) {
    if (hosts.insert(host_of(other)).second && hosts.size() <= kShown)
      names += (names.empty() ? "" : ", ") + host_names.at(host_of(other));
  }
  return (hosts.size() == 1 ? " Its host is " : " Their hosts include ") + names + ".";
}

}  // namespace lockstep::transport
