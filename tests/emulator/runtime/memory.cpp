// Loads and stores, and cp.async.
#include <cstring>

#include "layouts.h"
#include "machine.h"
#include "numbers.h"

using namespace emulator;

// ---- Global memory

void emulator::check_global(const char* instruction, const void* address, int bytes,
                            int alignment) {
  const u64 at = reinterpret_cast<u64>(address);
  REQUIRE((at & (alignment - 1)) == 0, "%s at %p is misaligned", instruction, address);
  for (const Extent& extent : std::span(launch->extents, launch->num_extents))
    if (at >= extent.start && at - extent.start + bytes <= extent.bytes) return;
  throw Fault{text("%s at %p is outside every tensor of the launch", instruction, address)};
}

u32 ptx::atomic_increment(u32* counter, u32 last) {
  check_global("atom.inc", counter, 4, 4);
  self->yield();
  const u32 before = *counter;
  *counter = before >= last ? 0 : before + 1;
  return before;
}

// ---- Shared memory

u32 ptx::shared_base() { return self->home->rank << RANK_SHIFT | SHARED_START; }

u32 ptx::in_block(u32 address, int rank) { return rank << RANK_SHIFT | within_block(address); }

Block& emulator::block_at(u32 address) {
  const std::span<Block> blocks = self->home->cluster->blocks;
  const u32 rank = address >> RANK_SHIFT;
  REQUIRE(rank < blocks.size(), "shared address %#x is outside the cluster", address);
  REQUIRE(blocks[rank].running, "reaches into block %d, which has exited", blocks[rank].index);
  return blocks[rank];
}

u32 emulator::local(u32 address) {
  REQUIRE(&block_at(address) == self->home, "shared address %#x is in another block", address);
  return within_block(address);
}

namespace {

constexpr Instruction LD_SHARED = {"ld.shared", false}, ST_SHARED = {"st.shared", true};
constexpr Instruction LDMATRIX = {"ldmatrix", false}, STMATRIX = {"stmatrix", true};
constexpr Instruction CP_ASYNC = {"cp.async", true};

template <class T>
T read_shared(const Instruction& how, u32 from) {
  T value;
  memcpy(&value, self->home->shared->access(*self, how, local(from), sizeof(T)), sizeof(T));
  return value;
}

template <class T>
void write_shared(Block& block, u32 to, T value) {
  memcpy(block.shared->access(*self, ST_SHARED, to, sizeof(T)), &value, sizeof(T));
}

// A lane's part in ldmatrix or stmatrix. The access to a row counts as that of the lane naming it.
struct Matrices {
  u32 row;
  std::array<Half, 8> elements;
};

void move_matrices(const Instruction& how, Matrices& mine, bool transpose) {
  Warp& warp = *self->warp;
  warp.meet(how.name, &mine, [&] {
    char* rows[LANES];
    for (int lane = 0; lane < LANES; ++lane) {
      const u32 row = warp.operands_of<Matrices>(lane).row;
      rows[lane] = self->home->shared->access(warp.threads[lane], how, row, CHUNK);
    }
    for (int lane = 0; lane < LANES; ++lane)
      for (int i = 0; i < 8; ++i) {
        const Cell cell = matrix_cell(lane, i, transpose);
        Half& in_memory = reinterpret_cast<Half*>(rows[cell.row])[cell.column];
        Half& in_register = warp.operands_of<Matrices>(lane).elements[i];
        how.writes ? in_memory = in_register : in_register = in_memory;
      }
  });
}

}  // namespace

u32 ptx::load_shared(u32 from) { return read_shared<u32>(LD_SHARED, from); }
Words ptx::load_shared_words(u32 from) { return read_shared<Words>(LD_SHARED, from); }
void ptx::store_shared(u32 to, u32 word) { write_shared(*self->home, local(to), word); }
void ptx::store_shared(u32 to, Floats pair) { write_shared(*self->home, local(to), pair); }
void ptx::store_cluster(u32 to, u32 word) { write_shared(block_at(to), within_block(to), word); }

Words emulator::load_matrices(u32 row, bool transpose) {
  Matrices mine = {local(row), {}};
  move_matrices(LDMATRIX, mine, transpose);
  return std::bit_cast<Words>(mine.elements);
}

void ptx::store_matrices(u32 row, Words words) {
  Matrices mine = {local(row), std::bit_cast<std::array<Half, 8>>(words)};
  move_matrices(STMATRIX, mine, false);
}

// ---- cp.async

void ptx::copy_async(u32 to, const void* from, bool valid) {
  if (valid) check_global(CP_ASYNC.name, from, CHUNK, CHUNK);
  self->home->shared->begin(*self, CP_ASYNC, local(to));
  self->copies.issue([to = local(to), from = valid ? from : nullptr] {
    const Actor& observer = self->awaits_copies ? *self->awaits_copies : *self;
    char* const chunk = self->home->shared->end(*self, CP_ASYNC, to, observer);
    from ? memcpy(chunk, from, CHUNK) : memset(chunk, 0, CHUNK);
  });
}

void ptx::copy_commit() { self->copies.commit(); }
void emulator::copy_wait(int pending) { self->copies.wait(pending); }
