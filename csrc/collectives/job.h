// This process's membership of a job. A forked child belongs to none until it joins its own.
#pragma once

#include "transport/transport.h"

namespace lockstep::collectives {

// Waits for the other ranks of this host. Only a process that was alone so far may join again.
void join(transport::Placement place, std::unique_ptr<transport::Wire> wire,
          const transport::Interrupt& interrupt);

transport::Transport& job_transport();

// See Transport::fail and Transport::leave. Outside a job they do nothing.
void fail_job(const std::string& reason);
void leave_job();

// For calls that have no process group to take one from.
std::chrono::milliseconds default_timeout();
void set_default_timeout(std::chrono::milliseconds timeout);

}  // namespace lockstep::collectives
