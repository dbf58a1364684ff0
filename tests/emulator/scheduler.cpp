// Runs a grid on one core, with a fiber for each CUDA thread.
//
// Nothing runs in step. A lane goes on until it must wait, and so does a warp, in a seeded order.
// So whatever relies on a barrier that is not there reads stale or poisoned memory.
#include "scheduler.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <list>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

// Not swapcontext, which makes a system call.
extern "C" void switch_fiber(void** save, void* resume);
asm(R"(.pushsection .text
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
.popsection)");

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr int kSavedRegisters = 6, kPollsOfALoop = 32;
constexpr unsigned char kPoison = 0xff;  // NaN in every float type
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kSharedMargin = 0;  // the sanitizer has its own
#else
constexpr size_t kSharedMargin = 1024;
#endif

struct Extent {
  uintptr_t start, end;
};

// As driver.py lays it out.
struct Launch {
  void (*kernel)(const void* argument);
  const void* argument;
  Dim3 grid, block;
  unsigned shared_bytes, resident_blocks, seed, extent_count;
  const Extent* extents;
};

enum class State { kReady, kInWarp, kAtBarrier, kPaused, kExited };

struct Thread : Place {
  State state = State::kReady;
  unsigned mask, polls = 0;
  void *fiber, *operands;
  Collective* collective;
  Site site;
  char* stack;
};

class Block;
Block* block;  // that is running
Thread *turns[kLanes + 1], **next_turn;
void* scheduler_fiber;
std::vector<char*> free_stacks;
std::string failure;

Thread& self() { return *static_cast<Thread*>(place); }

void pass_turn(void** save) {
  Thread* const next = *next_turn++;
  if (next) place = next;
  switch_fiber(save, next ? next->fiber : scheduler_fiber);
}

void suspend(State state) {
  self().state = state;
  self().polls = 0;
  pass_turn(&self().fiber);
}

char* take_stack() {
  if (free_stacks.empty()) {
    void* const start = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    static unsigned count;  // staggered, or all the tops would share a few lines of the cache
    return static_cast<char*>(start) + kStackBytes - count++ * 1216 % (64 << 10);
  }
  char* const top = free_stacks.back();
  free_stacks.pop_back();
  return top;
}

Dim3 unravel(size_t index, Dim3 size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y),
          unsigned(index / size.x / size.y)};
}

std::string describe(Dim3 at) {
  return "(" + std::to_string(at.x) + ", " + std::to_string(at.y) + ", " + std::to_string(at.z) +
         ")";
}

std::string describe(Site site) { return site.file + (":" + std::to_string(site.line)); }

std::string describe(const Thread& thread) {
  return "thread " + describe(thread.thread) +
         (thread.state == State::kExited ? " has exited" : " waits at " + describe(thread.site));
}

class Block {
 public:
  const Launch& launch;
  int votes = 0, counted_votes = 0;

  Block(const Launch& launch, size_t index, std::minstd_rand& random)
      : launch(launch), index_(unravel(index, launch.grid)), random_(random) {
    const Dim3 size = launch.block;
    threads_.reserve(size.x * size.y * size.z);
    for (Dim3 at{}; at.z < size.z; ++at.z)
      for (at.y = 0; at.y < size.y; ++at.y)
        for (at.x = 0; at.x < size.x; ++at.x) add_thread(at);
    for (size_t first = 0; first < threads_.size(); first += kLanes) warps_.push_back(first);
  }

  // Returns false while some thread waits for another block or rank.
  bool advance() {
    block = this;
    do {
      std::shuffle(warps_.begin(), warps_.end(), random_);
      for (const size_t first : warps_) {
        run_warp(&threads_[first], std::min<size_t>(kLanes, threads_.size() - first));
      }
      if (wake(State::kPaused)) return false;
      require_all_at_one_place();
      counted_votes = std::exchange(votes, 0);
    } while (wake(State::kAtBarrier));
    require_intact_margins();
    for (const Thread& thread : threads_) free_stacks.push_back(thread.stack);
    return true;
  }

  void* shared(const char* name, size_t bytes) {
    for (Variable& variable : shared_) {
      if (variable.name == name) return variable.bytes.data();
    }
    shared_.push_back({name, std::vector(bytes + kSharedMargin, kPoison)});
    return shared_.back().bytes.data();
  }

 private:
  struct Variable {
    const char* name;
    std::vector<unsigned char> bytes;
  };

  void add_thread(Dim3 at) {
    Thread& thread = threads_.emplace_back();
    static_cast<Place&>(thread) = {at, index_, launch.block, launch.grid};
    thread.stack = take_stack();
    void (*const start)() = [] {
      block->launch.kernel(block->launch.argument);
      suspend(State::kExited);
    };
    void** const return_address = reinterpret_cast<void**>(thread.stack) - 2;  // the ABI's alignment
    *return_address = reinterpret_cast<void*>(start);
    thread.fiber = return_address - kSavedRegisters;
  }

  void run_warp(Thread* lanes, unsigned count) {
    do {
      const unsigned first = random_(), odd_step = first / kLanes | 1;
      next_turn = turns;
      for (unsigned i = 0; i < kLanes; ++i) {
        const unsigned lane = (first + i * odd_step) % kLanes;
        if (lane < count && lanes[lane].state == State::kReady) *next_turn++ = lanes + lane;
      }
      if (next_turn == turns) return;
      *next_turn = nullptr;
      next_turn = turns;
      pass_turn(&scheduler_fiber);
      if (!failure.empty()) refuse("thread " + describe(place->thread) + " " + failure);
    } while (run_collectives(lanes, count));
  }

  static bool run_collectives(Thread* lanes, unsigned count) {
    bool has_run = false;
    for (unsigned first = 0, seen = 0; first < count; ++first) {
      const Thread& leader = lanes[first];
      if (seen >> first & 1 || leader.state != State::kInWarp) continue;
      void* operands[kLanes] = {};
      bool is_complete = true;
      for (unsigned lane = 0; lane < count; ++lane) {
        const Thread& other = lanes[lane];
        if (!(leader.mask >> lane & 1) || other.state == State::kExited) continue;
        const bool has_joined = other.state == State::kInWarp && other.mask == leader.mask &&
                                other.collective == leader.collective;
        is_complete &= has_joined;
        seen |= unsigned(has_joined) << lane;
        operands[lane] = other.operands;
      }
      if (!is_complete) continue;
      leader.collective(operands);
      for (unsigned lane = 0; lane < count; ++lane) {
        if (operands[lane]) lanes[lane].state = State::kReady;
      }
      has_run = true;
    }
    return has_run;
  }

  bool wake(State state) {
    bool has_woken = false;
    for (Thread& thread : threads_) {
      if (thread.state == state) thread.state = State::kReady, has_woken = true;
    }
    return has_woken;
  }

  // A GPU lets exited threads count as arrived, and takes any barrier for any other. CUDA does not.
  void require_all_at_one_place() const {
    const Thread& first = threads_[0];
    for (const Thread& other : threads_) {
      const bool is_with_first =
          other.state == first.state && (first.state == State::kExited ||
                                         (other.site.file == first.site.file &&
                                          other.site.line == first.site.line));
      if (!is_with_first) refuse(describe(first) + ", but " + describe(other));
    }
    if (first.state == State::kInWarp) refuse(describe(first) + " for lanes with another mask");
  }

  void require_intact_margins() const {
    for (const auto& [name, bytes] : shared_) {
      if (std::count(bytes.end() - kSharedMargin, bytes.end(), kPoison) != kSharedMargin) {
        refuse(std::string("a write went past the end of ") + (name ? name : "its shared memory"));
      }
    }
  }

  [[noreturn]] void refuse(const std::string& reason) const {
    throw std::runtime_error("in block " + describe(index_) + ", " + reason);
  }

  Dim3 index_;
  std::minstd_rand& random_;
  std::vector<Thread> threads_;
  std::vector<size_t> warps_;
  std::vector<Variable> shared_;
};

// One block runs to its end before the next starts, unless it waits and the card has room.
class Grid {
 public:
  explicit Grid(const Launch& launch)
      : launch_(launch),
        random_(launch.seed),
        queued_(size_t(launch.grid.x) * launch.grid.y * launch.grid.z) {
    std::iota(queued_.begin(), queued_.end(), 0);
    std::shuffle(queued_.begin(), queued_.end(), random_);
  }

  bool advance() {
    resident_.remove_if([](Block& waiting) { return waiting.advance(); });
    while (!queued_.empty() && resident_.size() < launch_.resident_blocks) {
      if (resident_.emplace_back(launch_, queued_.back(), random_).advance()) resident_.pop_back();
      queued_.pop_back();
    }
    return resident_.empty();
  }

 private:
  const Launch& launch_;
  std::minstd_rand random_;
  std::vector<size_t> queued_;
  std::list<Block> resident_;
};

}  // namespace

Place* place;

void sync_warp(Collective* collective, unsigned mask, void* operands, Site site) {
  Thread& thread = self();
  thread.collective = collective, thread.mask = mask, thread.operands = operands;
  thread.site = site;
  suspend(State::kInWarp);
}

int sync_block(bool predicate, Site site) {
  block->votes += predicate;
  self().site = site;
  suspend(State::kAtBarrier);
  return block->counted_votes;
}

void pause() { suspend(State::kPaused); }

void poll() {
  if (++self().polls == kPollsOfALoop) pause();
}

void* shared_memory(const char* name, size_t bytes) {
  return block->shared(name, name ? bytes : block->launch.shared_bytes);
}

void check_global(const void* address, size_t bytes, Site site) {
  const Launch& launch = block->launch;
  const uintptr_t start = reinterpret_cast<uintptr_t>(address);
  const bool is_inside =
      std::any_of(launch.extents, launch.extents + launch.extent_count,
                  [&](Extent extent) { return extent.start <= start && start + bytes <= extent.end; });
  if (is_inside && !(start & (bytes - 1))) return;
  failure = is_inside ? "makes a misaligned access" : "reaches outside every tensor";
  failure += " at " + describe(site);
  switch_fiber(&self().fiber, scheduler_fiber);
}

// For driver.py, which calls them under the GIL.
#pragma GCC visibility push(default)
extern "C" void* open_grid(const Launch* launch) { return new Grid(*launch); }
extern "C" void close_grid(void* grid) { delete static_cast<Grid*>(grid); }

// Returns "done", "waiting", or what went wrong.
extern "C" const char* advance_grid(void* grid) {
  failure.clear();
  try {
    return static_cast<Grid*>(grid)->advance() ? "done" : "waiting";
  } catch (const std::exception& error) {
    return (failure = error.what()).c_str();
  }
}
#pragma GCC visibility pop

}  // namespace emulator
