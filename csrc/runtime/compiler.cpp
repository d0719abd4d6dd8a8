#include "runtime/compiler.h"

#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <fstream>

#include "runtime/compiled.h"
#include "runtime/diagnosis/difference.h"
#include "runtime/diagnosis/metrics.h"
#include "runtime/diagnosis/spans.h"

namespace lockstep::runtime {

namespace {

// A compile starts once a program's runs have taken as long as ten would, and is first used after
// two more. So compiling adds about a tenth at most, even on one core.
constexpr double kCompilesToEarn = 10;
constexpr double kCompilesToSwitch = 2;

// The steps of a loop stay, however large they are.
constexpr int64_t kAlwaysKept = 8;
constexpr int64_t kMostEvaluatedBytes = int64_t{32} << 20;
// This keeps promoted programs from crowding the process, which would make tiers unrepeatable.
constexpr int64_t kMostPromotedOps = 30'000;

std::atomic<int64_t> unfinished_compiles{0};

int64_t most_compiled_bytes() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 8; }

void dump_if_asked(const Platform& platform, const Program& program) {
  const std::filesystem::path folder = switches::dump_folder();
  if (folder.empty()) return;
  const auto path = folder / (std::to_string(getpid()) + "_" + program.name() + ".mlir");
  try {
    const std::string text = stablehlo_of(platform, graph::decode(program.key()));
    std::filesystem::create_directories(folder);
    if (std::ofstream(path) << text) return;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "torch_xla: %s\n", error.what());
  }
  std::fprintf(stderr, "torch_xla: LOCKSTEP_DUMP_DIR: cannot write %s\n", path.c_str());
}

// So that a laptop's metrics show what the folder would spare a device that compiles.
bool is_known_on_disk(const Platform& platform, const Program& program) {
  const DiskCache& cache = platform.disk_cache();
  if (cache.folder.empty()) return false;
  const bool is_known = cache.note_evaluated(graph::portable_hash(program.key()));
  metrics::count(is_known ? "PersistentCacheHit" : "PersistentCacheMiss");
  return is_known;
}

}  // namespace

Compiler::Choice Compiler::choose(graph::Trace& trace, int device) {
  const std::scoped_lock lock(mutex_);
  Entry* entry = cache_.find(trace.key);
  bool is_new = false;
  if (entry == nullptr) {
    ProgramCache::History history = cache_.recall(trace.key);
    is_new = history.number == 0;
    entry = &admit(trace, std::move(history));
  }
  metrics::count(is_new ? "UncachedCompile" : "CachedCompile");
  const Choice choice{entry->program, earn(*entry, device), is_new};
  const auto trim = [&](Tier tier, int64_t most_bytes) {
    while (cache_.holdings(tier).programs > kAlwaysKept && cache_.holdings(tier).bytes > most_bytes)
      cache_.forget_oldest(tier);
  };
  static const int64_t most_compiled = most_compiled_bytes();
  trim(Tier::kEvaluated, kMostEvaluatedBytes);
  trim(Tier::kCompiled, most_compiled);
  return choice;
}

Compiler::Entry& Compiler::admit(graph::Trace& trace, ProgramCache::History history) {
  const bool is_new = history.number == 0;
  if (is_new) history.number = ++program_count_;
  const auto program =
      std::make_shared<Program>(std::move(trace.key), history.number, trace.op_count);
  if (is_new) dump_if_asked(platform_, *program);
  const auto start = spans::Clock::now();
  program->prepare_evaluator(platform_, trace.births);
  if (program->evaluator() == nullptr) {
    start_compile(program);
    last_in_foreground_ = program->compile_ticket.load();
    return cache_.insert({program, Tier::kCompiled, std::move(history)});
  }
  // Scripts count these samples to learn whether their steps have settled.
  if (const auto end = spans::Clock::now(); is_new && !is_known_on_disk(platform_, *program)) {
    metrics::sample("CompileTime", std::chrono::duration<double, std::nano>(end - start).count());
    if (spans::are_kept())
      spans::add({spans::Track::kCompiler, 0, "xla::compile " + program->name(), start, end});
  }
  return cache_.insert({program, Tier::kEvaluated, std::move(history)});
}

Tier Compiler::earn(Entry& entry, int device) {
  const Evaluator* evaluator = entry.program->evaluator();
  if (evaluator == nullptr) return Tier::kCompiled;
  const Settings& settings = platform_.settings();
  if (settings.compiling == Compiling::kNever || settings.needs_steady_bits() ||
      platform_.device_ids().size() > 1)
    return Tier::kEvaluated;

  const Evaluator::Estimate estimate = evaluator->estimate();
  const double runs_of_a_compile = estimate.compile_seconds / estimate.run_seconds;
  const double start = std::ceil(kCompilesToEarn * runs_of_a_compile);
  graph::Ints& runs = entry.history.runs;
  if (std::ssize(runs) <= device) runs.resize(device + 1);
  const auto earlier_runs = static_cast<double>(runs[device]++);
  if (entry.tier == Tier::kEvaluated && earlier_runs >= start) {
    if (make_room_to_promote(entry)) {
      cache_.promote(entry);
      start_compile(entry.program);
    } else {
      entry.history.earning_since = entry.history.last_use;
      runs.clear();
    }
    return Tier::kEvaluated;
  }
  return earlier_runs >= start + std::ceil(kCompilesToSwitch * runs_of_a_compile)
             ? Tier::kCompiled
             : Tier::kEvaluated;
}

// Only a program that has been idle for as long as this one has been earning gives way.
bool Compiler::make_room_to_promote(const Entry& entry) {
  const ProgramCache::Holdings& compiled = cache_.holdings(Tier::kCompiled);
  while (compiled.programs > 1 && compiled.ops + entry.program->op_count() > kMostPromotedOps) {
    if (cache_.oldest(Tier::kCompiled).history.last_use > entry.history.earning_since) return false;
    cache_.forget_oldest(Tier::kCompiled);
  }
  return true;
}

void Compiler::start_compile(const std::shared_ptr<Program>& program) {
  ++unfinished_compiles;
  program->compile_ticket = queue_.push([this, held = program]() mutable {
    relieve_crowding();
    held->compile(platform_);
    held = nullptr;
    --unfinished_compiles;
  });
}

void Compiler::relieve_crowding() {
  while (platform_.is_crowded()) {
    std::vector<std::shared_ptr<Program>> freed_without_the_lock;
    const std::scoped_lock lock(mutex_);
    const int64_t count = cache_.holdings(Tier::kCompiled).programs / 4;
    if (count == 0) return;
    while (std::ssize(freed_without_the_lock) < count)
      freed_without_the_lock.push_back(cache_.forget_oldest(Tier::kCompiled));
  }
}

bool Compiler::is_any_busy() { return unfinished_compiles > 0; }

std::string Compiler::describe_difference(int64_t number) {
  constexpr size_t kCompared = 16;
  const auto programs = back_from(number, kCompared);
  if (programs.empty()) return {};
  std::vector<const graph::Key*> earlier;
  for (const auto& program : std::span(programs).subspan(1)) earlier.push_back(&program->key());
  return runtime::describe_difference(programs.front()->key(), earlier);
}

std::string Compiler::stablehlo(int64_t number) {
  const auto programs = back_from(number, 1);
  return programs.empty() ? std::string()
                          : stablehlo_of(platform_, graph::decode(programs.front()->key()));
}

void Compiler::wait(const Program& program, const InterruptCheck& check_interrupt) const {
  constexpr std::chrono::seconds kQuietFor(5);
  auto notice_time = std::chrono::steady_clock::now() + kQuietFor;
  queue_.wait(program.compile_ticket, [&] {
    if (check_interrupt) check_interrupt();
    if (std::chrono::steady_clock::now() < notice_time) return;
    notice_time = std::chrono::steady_clock::time_point::max();
    if (last_announced_.exchange(program.number()) == program.number()) return;
    std::fprintf(
        stderr,
        "torch_xla: still compiling program %ld, of %ld ops. Steps like this one will reuse it.\n",
        program.number(), program.op_count());
  });
}

std::vector<std::shared_ptr<const Program>> Compiler::back_from(int64_t number, size_t most) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<const Program>> programs(1);
  for (const Entry& entry : cache_.by_recency()) {
    const std::shared_ptr<Program>& program = entry.program;
    if (program->number() == number) programs.front() = program;
    if (program->number() < number && programs.size() < most) programs.push_back(program);
  }
  if (!programs.front()) programs.clear();
  return programs;
}

}  // namespace lockstep::runtime
