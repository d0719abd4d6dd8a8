// Reductions for groups that span hosts. They reduce within each host first, so that the network
// carries one contribution for each host instead of one for each rank.
#pragma once

#include "transport/reduction.h"
#include "transport/rounds.h"

namespace lockstep::transport {

class Hierarchy {
 public:
  Hierarchy(Lane& lane, const Ranks& members);

  // False if the group lies on one host, or has no two members on any.
  bool saves_traffic() const { return leaders_.size() > 1 && leaders_.size() < members_.size(); }

  void all_reduce(Activity activity, const Reduction& how, const Stream& input,
                  const Stream& output) const;
  void reduce_scatter(const Activity& activity, const Reduction& how, const Stream& input,
                      const Stream& output) const;

 private:
  Lane& lane_;
  const Ranks& members_;
  Ranks neighbours_;  // The members on this host.
  Ranks leaders_;     // The first member on each host.
};

}  // namespace lockstep::transport
