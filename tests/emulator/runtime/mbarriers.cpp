// mbarriers. A phase ends when both its arrivals and its bytes have come.
#include "machine.h"

using namespace emulator;

namespace {

constexpr int MAX_COUNT = (1 << 20) - 1;
// It stays in flight for good, so that any ordinary access to the same bytes is a fault.
constexpr Instruction MBARRIER = {"mbarrier", true};

void arrive_at(Mbarrier& barrier) {
  REQUIRE(barrier.pending > 0, "arrives at an mbarrier whose phase has had all its arrivals");
  merge(barrier.gathered, *self->seen);
  self->release_own(barrier.gathered);
  --barrier.pending;
  barrier.advance_if_complete();
  self->yield();
}

}  // namespace

Mbarrier& Block::mbarrier(u32 address, const Actor& user) {
  const auto found = mbarriers.find(within_block(address));
  REQUIRE(found != mbarriers.end() &&
              user.follows(*found->second.initialised_by, found->second.initialised_at),
          "uses the mbarrier at offset %d of block %d, but may not see it initialised",
          within_block(address) - SHARED_START, index);
  return found->second;
}

void Mbarrier::complete_bytes(int bytes) {
  pending_bytes -= bytes;
  advance_if_complete();
}

void Mbarrier::advance_if_complete() {
  REQUIRE(std::abs(pending_bytes) <= MAX_COUNT, "an mbarrier's count of bytes overflows");
  if (pending || pending_bytes) return;
  REQUIRE(last_phase_seen, "an mbarrier ends two phases with no wait between them");
  release_own(gathered);
  seen = std::make_shared<Times>(gathered);
  ++phase, pending = expected, last_phase_seen = false;
  wake_all(sleepers);
}

void ptx::barrier_init(u32 address, int arrivals) {
  Block& block = *self->home;
  REQUIRE(1 <= arrivals && arrivals <= MAX_COUNT, "an mbarrier cannot count %d", arrivals);
  REQUIRE(block.cluster->actors < MAX_ACTORS, "so many mbarriers are not modelled");
  block.shared->begin(*self, MBARRIER, local(address), 8);
  Mbarrier& barrier = block.mbarriers[local(address)];
  barrier.id = block.cluster->actors++, barrier.block = block.index, barrier.thread = -1;
  barrier.initialised_by = self, barrier.initialised_at = self->now;
  barrier.expected = barrier.pending = arrivals;
}

void ptx::arrive(u32 address) { arrive_at(block_at(address).mbarrier(address, *self)); }

void ptx::arrive_releasing(u32 address) {
  self->cluster_releases.push_back(self->now);
  arrive(address);
}

// The copies land now, but as the barrier's: only a wait for its phase is ordered after them.
void ptx::arrive_after_copies(u32 address) {
  Mbarrier& barrier = self->home->mbarrier(local(address), *self);
  self->awaits_copies = &barrier;
  self->copies.commit();
  self->copies.wait(0);
  self->awaits_copies = nullptr;
  self->last_awaited_copies = &barrier, self->last_awaited_at = barrier.now;
  arrive_at(barrier);
}

void ptx::arrive_expecting(u32 address, int bytes) {
  Mbarrier& barrier = self->home->mbarrier(local(address), *self);
  barrier.pending_bytes += bytes;
  arrive_at(barrier);
}

// Only the parity is compared, so a thread that is a whole phase late or early is misled here too.
void ptx::wait(u32 address, int parity) {
  REQUIRE(parity == 0 || parity == 1, "waits for parity %d", parity);
  Mbarrier& barrier = self->home->mbarrier(local(address), *self);
  self->waits_on = local(address);
  while (barrier.phase % 2 == parity) {
    barrier.sleepers.push_back(self);
    self->sleep("mbarrier.try_wait");
  }
  self->waits_on = 0;
  barrier.last_phase_seen = true;
  self->seen = merged(self->seen, barrier.seen);
}

void ptx::wait_acquiring(u32 address, int parity) {
  wait(address, parity);
  self->seen_at_cluster_scope = self->seen;
}
