#include "collectives/side_calls.h"

#include <unistd.h>

#include <list>

#include "collectives/job.h"
#include "runtime/process.h"

namespace lockstep::collectives {
namespace {

using runtime::TaskQueue;

struct Side {
  std::unique_ptr<TaskQueue> queue;
  // Which way the latest call went.
  enum class Way : uint8_t { kNone, kDevice, kAside } way = Way::kNone;
};

// By lane. Never freed, since the tasks hold tensors and a forked child lacks the threads.
struct Sides {
  pid_t process = getpid();
  std::mutex mutex;
  std::map<uint64_t, Side> of_lanes;
  std::list<std::future<void>> alone;
};

Sides& sides() {
  static std::atomic<Sides*> latest = new Sides;
  Sides* known = latest;
  if (known->process != getpid()) latest.compare_exchange_strong(known, new Sides);
  return *latest;
}

thread_local bool is_leading = gettid() == getpid();

class SideTask final : public Pending {
 public:
  SideTask(std::string description, TaskQueue& queue, std::function<int()> task)
      : description_(std::move(description)), queue_(queue) {
    auto packaged = std::make_shared<std::packaged_task<int()>>(std::move(task));
    peer_ = packaged->get_future();
    ticket_ = queue.push([packaged] { (*packaged)(); });
  }

  bool is_done() override { return queue_.is_finished(ticket_); }

  int wait(Timeout timeout) override {
    TORCH_CHECK(!timeout || peer_.wait_for(*timeout) == std::future_status::ready, "the wait for ",
                description_, " timed out after ", timeout->count(), " ms");
    queue_.wait(ticket_, runtime::interrupt_check());
    return peer_.get();
  }

 private:
  std::string description_;
  TaskQueue& queue_;
  std::shared_future<int> peer_;
  TaskQueue::Ticket ticket_;
};

// Returns the lane's queue, if it has needed one, and whether the last call went the other way.
std::pair<TaskQueue*, bool> turn(const transport::Call& call, Side::Way way) {
  Sides& all = sides();
  const std::scoped_lock lock(all.mutex);
  Side& side = all.of_lanes[call.lane_key()];
  if (way == Side::Way::kAside && !side.queue)
    side.queue = std::make_unique<TaskQueue>("xla-group");
  const Side::Way last = std::exchange(side.way, way);
  return {side.queue.get(), last != way && last != Side::Way::kNone};
}

}  // namespace

void lead_this_thread() { is_leading = true; }

bool is_leading_thread() { return is_leading; }

std::shared_ptr<Pending> run_aside(const transport::Call& call, std::function<int()> task) {
  const auto [queue, has_turned] = turn(call, Side::Way::kAside);
  if (has_turned) {
    queue->push([earlier = runtime::device().submit_host_task([] {})] { earlier.outcome.wait(); });
  } else if (runtime::Device* device = runtime::running_device(); device != nullptr && is_leading) {
    // The other members may be waiting for one of these.
    device->submit_effects();
  }
  return std::make_shared<SideTask>(call.description, *queue, std::move(task));
}

void follow_side_calls(const transport::Call& call) {
  if (call.group == 0) return;
  const auto [queue, has_turned] = turn(call, Side::Way::kDevice);
  if (!has_turned || queue->is_finished(queue->last_pushed())) return;
  runtime::device().submit_host_task(
      [queue, ticket = queue->last_pushed()] { queue->wait(ticket); });
}

void run_alone(std::function<void()> task) {
  const std::scoped_lock lock(sides().mutex);
  sides().alone.remove_if([](const std::future<void>& earlier) {
    return earlier.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  // The task's tensors may need the GIL to be freed, so its own thread frees them.
  sides().alone.push_back(std::async(
      std::launch::async, [task = std::move(task)]() mutable { std::exchange(task, nullptr)(); }));
}

void finish_side_calls() {
  std::vector<TaskQueue*> queues;
  std::list<std::future<void>> waited_for_when_freed;
  {
    const std::scoped_lock lock(sides().mutex);
    waited_for_when_freed.swap(sides().alone);
    for (const auto& [lane, side] : sides().of_lanes) {
      if (side.queue) queues.push_back(side.queue.get());
    }
  }
  for (const TaskQueue* queue : queues)
    queue->wait(queue->last_pushed(), runtime::interrupt_check());
}

}  // namespace lockstep::collectives
