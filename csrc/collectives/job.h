// This process's membership of a job. A forked child belongs to none until it joins its own.
#pragma once

#include "pjrt/key_value.h"
#include "transport/transport.h"

namespace lockstep::collectives {

// Waits for the other ranks of this host. Only a process that was alone so far may join again.
void join(transport::Placement place, transport::Wires wires,
          const transport::Interrupt& interrupt);

transport::Transport& job_transport();

// As the transport's own, but entered in the journal.
int run_on_transport(const transport::Call& call, const transport::Stream& input,
                     const transport::Stream& output, bool holds_up_rank = true);
std::vector<std::string> gather_on_transport(const transport::Call& call, std::string_view payload,
                                             transport::Interrupt interrupt);

// Makes each device of the process a replica that runs native collectives. Those of a job with
// several processes need its store.
void join_devices(const std::optional<pjrt::KeyValueStore>& store);
// Undoes that. A device that is stuck in a collective keeps its peers, which end every wait for it.
void part_devices();

// Whether the current device is such a replica.
bool is_native_replica();
// Whether the transport joins this process to others.
bool has_joined_peers();

// The rank and the job of the calling thread.
struct Standing {
  int rank;
  int world_size;
};
Standing standing();

// See Transport::fail and Transport::leave. Outside a job they do nothing. They speak for
// the calling thread's replica.
void fail_job(const std::string& reason);
void leave_job();

// For calls that have no process group to take one from.
std::chrono::milliseconds default_timeout();
void set_default_timeout(std::chrono::milliseconds timeout);

}  // namespace lockstep::collectives
