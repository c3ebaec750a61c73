// Instructions by which threads find their place, and meet.
#include "machine.h"

using namespace emulator;

int ptx::thread() { return self->thread; }
int ptx::block() { return self->block; }
int ptx::blocks() { return launch->blocks; }

// The first assertion of a launch to fail, or null. The grid runs on, which is the worst that a GPU
// can do before it stops.
extern "C" {
[[gnu::visibility("default")]] const char* failed_assertion;
}

void ptx::require(bool holds, const char* message) {
  if (!holds && !failed_assertion) failed_assertion = message;
}

void ptx::sync_warp() {
  self->warp->meet("bar.warp.sync", nullptr, [] { synchronize(self->warp->threads); });
}

void ptx::sync_block() {
  self->home->meet("bar.sync", nullptr, [] { synchronize(self->home->threads); });
}

void ptx::sync_cluster() {
  Cluster& cluster = *self->home->cluster;
  self->cluster_releases.push_back(self->now);
  cluster.meet("barrier.cluster", nullptr, [&] { synchronize(cluster.threads); });
  self->seen_at_cluster_scope = self->seen;
}

// Like `shuffle`, this gathers the lanes but orders no memory.
bool ptx::elect() {
  constexpr int LEADER = 5;  // the manual promises the same lane each time, but not lane 0
  self->warp->meet("elect.sync", nullptr, [] {});
  return self->lane() == LEADER;
}

u32 emulator::shuffle(u32 value, int lane) {
  struct Operands {
    u32 value, source, result;
  } mine = {value, u32(lane) % LANES, 0};
  Warp& warp = *self->warp;
  warp.meet("shfl.sync", &mine, [&] {
    for (int i = 0; i < LANES; ++i) {
      Operands& its = warp.operands_of<Operands>(i);
      its.result = warp.operands_of<Operands>(its.source).value;
    }
  });
  return mine.result;
}

// A warp that grows waits until others of its block have given up enough.
void emulator::set_registers(int registers, bool grow) {
  static constexpr const char* NAME = "setmaxnreg";
  Warp& warp = *self->warp;
  Block& block = *self->home;
  warp.meet(NAME, nullptr, [&] {
    const int gain = registers - warp.registers;
    REQUIRE(
        24 <= registers && registers <= 256 && registers % 8 == 0 && (grow ? gain >= 0 : gain <= 0),
        "setmaxnreg cannot go from %d to %d", warp.registers, registers);
    while (gain > block.spare_registers) {
      block.short_of_registers.push_back(self);
      self->sleep(NAME);
    }
    block.spare_registers -= gain;
    warp.registers = registers;
    wake_all(block.short_of_registers);
  });
}
