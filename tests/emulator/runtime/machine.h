// The state of a running grid: threads, warps, blocks and clusters.
#pragma once

#include <functional>
#include <map>
#include <span>

#include "fiber.h"
#include "shared_memory.h"

namespace emulator {

constexpr int LANES = 32;

// What a thread or warp has issued, in commit groups. Each finishes at the last moment it may:
// in the wait that demands it.
class AsyncGroups {
 public:
  void issue(std::function<void()> finish) { pending.push_back({committed, std::move(finish)}); }
  void commit() { ++committed; }
  bool idle() const { return pending.empty(); }

  void wait(int groups_left) {
    auto next = pending.begin();
    for (; next != pending.end() && next->group < committed - groups_left; ++next) next->finish();
    pending.erase(pending.begin(), next);
  }

 private:
  struct Operation {
    int group;
    std::function<void()> finish;
  };
  std::vector<Operation> pending;
  int committed = 0;
};

struct Warp;
struct Block;
struct Cluster;

struct Thread : Actor {
  Warp* warp;
  Block* home;
  Fiber* fiber;
  AsyncGroups copies, box_stores;
  const Actor* awaits_copies = nullptr;        // an mbarrier, in place of the thread itself
  const Actor* last_awaited_copies = nullptr;  // such an mbarrier, and its moment then
  u32 last_awaited_at = 0;
  void* operands = nullptr;        // of the collective instruction that it is in
  const char* waits_at = nullptr;  // an instruction
  u32 waits_on = 0;                // an mbarrier
  bool exited = false;

  int lane() const { return thread % LANES; }
  void sleep(const char* instruction);
  void wake();
  // Gives other warps a chance to run.
  void yield() { fiber->suspend(); }
};

// Threads that run some instructions together.
struct Team {
  std::span<Thread> threads;
  size_t arrived = 0;
  const char* instruction = nullptr;

  // Waits for the whole team. The last to come runs `perform` for all.
  template <class Perform>
  void meet(const char* name, void* operands, Perform perform);

  template <class Operands>
  Operands& operands_of(int member) const {
    return *static_cast<Operands*>(threads[member].operands);
  }
};

struct Warp : Team {
  u32 awake = ~0u;  // a bit for each lane
  int registers;
  AsyncGroups products;
  bool products_fenced = false;
};

struct Mbarrier : Actor {
  u32 initialised_at;
  const Actor* initialised_by;
  int expected, pending, pending_bytes = 0, phase = 0;
  bool last_phase_seen = true;
  Times gathered = {};  // from all arrivals so far; `seen` has those of finished phases
  std::vector<Thread*> sleepers;

  void complete_bytes(int bytes);
  void advance_if_complete();
};

struct Block : Team {
  int index, rank;
  Cluster* cluster;
  SharedMemory* shared;
  std::map<u32, Mbarrier> mbarriers;
  int running;  // threads
  int spare_registers = 0;
  std::vector<Thread*> short_of_registers;

  // Faults unless it is initialised, as far as `user` can know.
  Mbarrier& mbarrier(u32 address, const Actor& user);
};

struct Cluster : Team {
  std::span<Block> blocks;
  int actors;
};

// device.py mirrors these three.
struct Extent {
  u64 start, bytes;
};

enum class Schedule { FORWARD, BACKWARD, SHUFFLED };

struct Launch {
  void (*run_thread)(const void* parameter);
  const void* parameter;
  const Extent* extents;  // all the global memory that it may touch
  int num_extents;
  int blocks, threads, cluster, shared_bytes;
  int resident_blocks;
  Schedule schedule;
  u32 seed;
};

inline const Launch* launch;
inline Thread* self;
// Loads that the copy engine has accepted. The scheduler lands them.
inline std::vector<std::function<void()>> boxes_in_flight;

// A shared::cluster address has its block's rank above the address within that block.
constexpr int RANK_SHIFT = 24;
constexpr u32 within_block(u32 address) { return address % (1 << RANK_SHIFT); }
// The block that an address is in, which must still be running.
Block& block_at(u32 address);
// The address within this block, for an instruction that cannot reach any other.
u32 local(u32 address);

inline void Thread::sleep(const char* instruction) {
  waits_at = instruction;
  warp->awake &= ~(1u << lane());
  fiber->suspend();
}

inline void Thread::wake() { warp->awake |= 1u << lane(); }

inline void wake_all(std::vector<Thread*>& sleepers) {
  for (Thread* thread : sleepers) thread->wake();
  sleepers.clear();
}

template <class Perform>
void Team::meet(const char* name, void* operands, Perform perform) {
  REQUIRE(!arrived || name == instruction, "runs %s while others wait for it at %s", name,
          instruction);
  instruction = name;
  self->operands = operands;
  if (++arrived < threads.size()) return self->sleep(name);
  arrived = 0;
  perform();
  for (Thread& thread : threads) thread.wake();
}

}  // namespace emulator
