// The small kernel for grouped products, in one launch. The rows are cut into pieces as if the groups were equal, and a
// unit of work is a piece by one tile's columns. A thread block takes a run of units, and its teams of warps take those
// in turn. A team computes a tile for each group that it finds in its piece.
#pragma once

#include "group_cursor.cuh"
#include "small.cuh"

namespace fusedops::portable {

struct GroupedParams {
  Divisor col_tiles, pieces_per_share;
  uint32_t share;  // see even_share()
  uint32_t units, units_per_block;
  bool may_be_even;
  SmallParams small;
};

// They lie along the block's y.
template <typename S>
constexpr int kTeams = teams_of(S::kSpec);

template <typename S>
__device__ __forceinline__ void sync_team() {
  if constexpr (S::kPipelines == 1) {
    __syncwarp();
  } else {
    asm volatile("bar.sync %0, %1;" ::"r"(kTeams<S> > 1 ? 1 + threadIdx.y : 1), "n"(32 * S::kPipelines) : "memory");
  }
}

// Its group is the guess.
template <typename S>
__device__ __forceinline__ SmallTile tile_of(const GroupedParams& params, uint32_t unit) {
  uint32_t piece = params.col_tiles.take(unit);
  const uint32_t guess = params.pieces_per_share.take(piece), row = guess * params.share + piece * S::kRows;
  const uint32_t share_end = min((guess + 1) * params.share, uint32_t(params.small.job.a.extent));
  return {0, guess, row, min(row + S::kRows, share_end), unit * S::kCols};
}

template <typename S, typename Math, bool kBColDense>
__global__ void __launch_bounds__(kTeams<S>* S::kPipelines* S::kThreads, S::kBlocksPerSm / kTeams<S>)
    small_grouped_gemm(const __grid_constant__ GroupedParams params) {
  constexpr int kTeamThreads = S::kPipelines * S::kThreads;
  extern __shared__ __align__(128) uint8_t shared[];
  const Job& job = params.small.job;
  const Operand a = oriented<false>(job.a), b = oriented<kBColDense>(job.b);
  const uint32_t team = kTeams<S> > 1 ? threadIdx.y : 0;
  uint8_t* const stages = shared + team * S::kPipelines * kWarpBytes<S>;
  const uint32_t first_unit = blockIdx.x * params.units_per_block;
  const uint32_t end_unit = min(first_unit + params.units_per_block, params.units);
  uint32_t unit = first_unit + team;
  SmallTile tile = tile_of<S>(params, min(unit, end_unit - 1));
  GroupCursor at_piece, at_tile;
  // The first tile's loads start on the guess.
  GroupCursor::Group group{params.may_be_even ? tile.b_batch : job.groups};
#pragma unroll 1
  for (bool guessing = true;; guessing = false) {
    const bool padding = group.index == job.groups;
    tile.b_batch = padding ? 0 : group.index;
    SmallProduct<S, Math, /*kAColDense=*/false, kBColDense> product(a, b, tile, padding ? 0 : job.k, params.small,
                                                                    stages);
    if (guessing) product.wait_for_previous_kernel();
    product.start();
    SmallEpilogue<S> epilogue(job, tile);
    if (guessing) {
      at_piece.start<kTeams<S> * kTeamThreads>(job, tile_of<S>(params, first_unit).row,
                                               team * kTeamThreads + threadIdx.x);
      if (unit >= end_unit) return product.abandon();
      const uint32_t guess = group.index;
      group = at_piece.seek(job, tile.row), at_tile = at_piece;
      if (group.index != guess) {
        product.abandon();
        continue;
      }
    }
    product.finish();
    const uint32_t end = min(group.end, tile.row_end);
    epilogue.leave_out(tile.row_end - end);
    sync_team<S>();
    epilogue.run(params.small.finish, padding, stages, kWarpBytes<S>);
    if (end < tile.row_end) {
      group = at_tile.seek(job, tile.row = end);
    } else if ((unit += kTeams<S>) < end_unit) {
      tile = tile_of<S>(params, unit);
      group = at_piece.seek(job, tile.row), at_tile = at_piece;
    } else {
      return;
    }
    sync_team<S>();
  }
}

template <typename S, typename Math>
Status launch_teams(const Launch& launch, const Job& job, const Plan& plan) {
  const int64_t rows = job.a.extent, share = even_share(job), pieces_per_share = ceil_div(share, S::kRows);
  const int64_t col_tiles = ceil_div(job.b.extent, S::kCols);
  const uint32_t units = (rows / share * pieces_per_share + ceil_div(rows % share, S::kRows)) * col_tiles;
  const uint32_t units_per_block = ceil_div(units, launch.card.multiprocessors * S::kBlocksPerSm) * kTeams<S>;
  const GroupedParams params{
      Divisor::of(col_tiles), Divisor::of(pieces_per_share), uint32_t(share), units, units_per_block,
      rows >= job.groups,     small_params<S>(job, plan)};
  const Geometry geometry{ceil_div(units, units_per_block), dim3(S::kPipelines * S::kThreads, kTeams<S>),
                          kTeams<S> * S::kPipelines * kWarpBytes<S>};
  return is_col_dense(job.b.layout) ? launch_kernel<small_grouped_gemm<S, Math, true>>(launch, geometry, params)
                                    : launch_kernel<small_grouped_gemm<S, Math, false>>(launch, geometry, params);
}

// `a` has dense rows.
template <template <typename> class MathOf, typename T, Family kFamily>
Status launch_grouped(const Launch& launch, const Job& job, const Plan& plan) {
  return with_kernel<kFamily>(plan.kernel, [&](auto index) -> Status {
    using S = Shape<T, decltype(index)::value>;
    if constexpr (finds_groups(S::kSpec)) {
      return launch_teams<S, MathOf<S>>(launch, job, plan);
    } else {
      return "the plan's kernel takes no groups";
    }
  });
}

}  // namespace fusedops::portable
