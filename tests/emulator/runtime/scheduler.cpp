// Runs a grid, a few blocks at a time, choosing which warp goes next.
#include <deque>
#include <random>

#include "machine.h"

namespace emulator {
namespace {

constexpr int REGISTERS_PER_SM = 64 << 10;

std::string fault_in_fiber;

// An exception must not leave the stack that it was thrown on.
void thread_main() {
  try {
    launch->run_thread(launch->parameter);
    REQUIRE(self->copies.idle(), "exits with a cp.async in flight");
    const Actor* const barrier = self->last_awaited_copies;
    REQUIRE(!barrier || self->follows(*barrier, self->last_awaited_at),
            "exits before the mbarrier has seen its cp.async land");
    REQUIRE(self->box_stores.idle(), "exits while a TMA store may still read shared memory");
    REQUIRE(self->warp->products.idle(), "exits with a wgmma in flight");
  } catch (const Fault& fault) {
    fault_in_fiber = text("block %d, thread %d: ", self->block, self->thread) + fault.message;
  }
  self->exited = true;
  --self->home->running;
  self->sleep("its exit");
}

// Stacks and shared memories are slow to make, so launches reuse them.
template <class T>
T& pooled(size_t index) {
  static std::deque<T> pool;
  if (pool.size() <= index) pool.resize(index + 1);
  return pool[index];
}

// Blocks that are resident together.
class Wave {
 public:
  Wave(int first_block, int num_blocks)
      : threads(num_blocks * launch->threads),
        warps(threads.size() / LANES),
        blocks(num_blocks),
        clusters(num_blocks / launch->cluster),
        random(launch->seed + first_block) {
    deal_threads(warps), deal_threads(blocks), deal_threads(clusters);
    for (Warp& warp : warps) warp.registers = REGISTERS_PER_SM / launch->threads / 8 * 8;
    for (size_t i = 0; i < clusters.size(); ++i) {
      clusters[i].blocks = std::span(blocks).subspan(i * launch->cluster, launch->cluster);
      clusters[i].actors = clusters[i].threads.size();
      REQUIRE(clusters[i].actors <= MAX_ACTORS, "clusters this large are not modelled");
    }
    for (int i = 0; i < num_blocks; ++i) start_block(i, first_block + i);
    for (size_t i = 0; i < threads.size(); ++i) start_thread(i);
  }

  // Always runs the first in `order` that can run, so those at the back starve for as long as the
  // kernel's own barriers let them.
  void run() {
    std::vector<Warp*> order;
    for (Warp& warp : warps) order.push_back(&warp);
    order.push_back(COPY_ENGINE);
    if (launch->schedule == Schedule::BACKWARD) std::reverse(order.begin(), order.end());
    const auto can_run = [](Warp* warp) { return warp ? warp->awake : !boxes_in_flight.empty(); };
    for (int turn = 0;; ++turn) {
      if (launch->schedule == Schedule::SHUFFLED && turn % TURNS_PER_SHUFFLE == 0)
        std::shuffle(order.begin(), order.end(), random);
      const auto next = std::find_if(order.begin(), order.end(), can_run);
      if (next == order.end()) break;
      *next == COPY_ENGINE ? land_a_box() : run_lanes(**next);
    }
    for (const Block& block : blocks)
      if (block.running) throw Fault{"deadlock:" + who_waits()};
  }

 private:
  static constexpr Warp* COPY_ENGINE = nullptr;
  static constexpr int TURNS_PER_SHUFFLE = 64;

  template <class Teams>
  void deal_threads(Teams& teams) {
    const size_t size = threads.size() / teams.size();
    for (size_t i = 0; i < teams.size(); ++i)
      teams[i].threads = std::span(threads).subspan(i * size, size);
  }

  void start_block(int i, int index) {
    Block& block = blocks[i];
    block.index = index, block.rank = i % launch->cluster;
    block.cluster = &clusters[i / launch->cluster];
    block.running = launch->threads;
    block.shared = &pooled<SharedMemory>(i);
    block.shared->reset(launch->shared_bytes);
  }

  void start_thread(int i) {
    Thread& thread = threads[i];
    thread.warp = &warps[i / LANES], thread.home = &blocks[i / launch->threads];
    thread.id = i % (launch->threads * launch->cluster);
    thread.block = thread.home->index, thread.thread = i % launch->threads;
    thread.fiber = &pooled<Fiber>(i);
    thread.fiber->start(thread_main);
  }

  static void run_lanes(Warp& warp) {
    for (int lane = 0; lane < LANES; ++lane) {
      if (!(warp.awake >> lane & 1)) continue;
      self = &warp.threads[lane];
      self->fiber->resume();
      if (!fault_in_fiber.empty()) throw Fault{fault_in_fiber};
    }
  }

  // Nothing orders one load against another.
  void land_a_box() {
    std::swap(boxes_in_flight[random() % boxes_in_flight.size()], boxes_in_flight.back());
    boxes_in_flight.back()();
    boxes_in_flight.pop_back();
  }

  // A line for each run of threads that wait at the same place.
  std::string who_waits() const {
    const auto place = [](const Thread& t) { return std::tuple(t.block, t.waits_at, t.waits_on); };
    std::string lines;
    for (auto first = threads.begin(), last = first; first != threads.end(); first = ++last) {
      while (last + 1 != threads.end() && place(last[1]) == place(*first)) ++last;
      if (first->exited) continue;
      lines += text("\n  block %d, threads %d to %d wait at %s", first->block, first->thread,
                    last->thread, first->waits_at);
      if (first->waits_on) lines += text(" on shared offset %d", first->waits_on - SHARED_START);
    }
    return lines;
  }

  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Block> blocks;
  std::vector<Cluster> clusters;
  std::minstd_rand random;
};

}  // namespace

// Returns the fault's message, or null.
extern "C" [[gnu::visibility("default")]] const char* run_grid(const Launch* given) {
  static std::string message;
  launch = given;
  fault_in_fiber.clear();
  boxes_in_flight.clear();
  const int at_once = std::max(launch->resident_blocks / launch->cluster, 1) * launch->cluster;
  try {
    REQUIRE(launch->threads % LANES == 0, "partial warps are not modelled");
    for (int first = 0; first < launch->blocks; first += at_once)
      Wave(first, std::min(at_once, launch->blocks - first)).run();
  } catch (const Fault& fault) {
    return (message = fault.message).c_str();
  }
  return nullptr;
}

}  // namespace emulator
