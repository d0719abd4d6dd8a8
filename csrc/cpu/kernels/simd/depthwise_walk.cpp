#include "cpu/kernels/simd/depthwise_walk.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// Where a line of taps starts in the weight, and the line under it.
struct Row {
  int64_t tap;
  const float* line;
};

void place(const TapRun& run, const Row row, int64_t first, PlacedRun& placed) {
  placed.first_tap = row.tap + run.first_tap;
  placed.taps = run.taps;
#pragma omp simd
  for (int64_t i = 0; i < kMostSources; ++i)
    placed.sources[i] = run.sources[i] < 0 ? nullptr : row.line + (first + run.sources[i]);
}

// The tiles go through an array about evenly.
class Pace {
 public:
  Pace(const float* first, int64_t size, int64_t tiles, int64_t channels)
      : first_(first),
        of_tile_(static_cast<double>(size) / static_cast<double>(tiles)),
        piece_(parts(size, tiles * parts(channels, kLanes))) {}

  Stream from(int64_t tile) const {
    constexpr int64_t kLead = 32 * kLine;
    return {first_ + kLead + static_cast<int64_t>(static_cast<double>(tile) * of_tile_), piece_};
  }

 private:
  const float* first_;
  double of_tile_;
  int64_t piece_;
};

// Lines run along x, and are numbered through the batch.
struct Lines {
  int64_t source_length() const { return shape.x.sources(is_forward) * shape.inputs; }
  int64_t target_length() const { return shape.x.targets(is_forward) * shape.inputs; }
  int64_t source_count() const {
    return shape.batch * shape.z.sources(is_forward) * shape.y.sources(is_forward);
  }
  int64_t target_count() const {
    return shape.batch * shape.z.targets(is_forward) * shape.y.targets(is_forward);
  }

  // About how many lines beyond its own place a target reads the sources.
  int64_t reach() const {
    const auto along = [&](const Axis& axis) {
      return ((axis.taps - 1) * axis.dilation / 2) + (is_forward ? axis.stride - 1 : 0);
    };
    return (along(shape.z) * shape.y.sources(is_forward)) + along(shape.y);
  }

  void find_rows(int64_t target, std::vector<Row>& rows) const {
    const auto [plane, y] = std::div(target, shape.y.targets(is_forward));
    const auto [sample, z] = std::div(plane, shape.z.targets(is_forward));
    rows.clear();
    for (int64_t z_tap = 0; z_tap < shape.z.taps; ++z_tap) {
      const int64_t from_z = shape.z.source_at(is_forward, z, z_tap);
      const int64_t top =
          ((sample * shape.z.sources(is_forward)) + from_z) * shape.y.sources(is_forward);
      for (int64_t y_tap = 0; from_z >= 0 && y_tap < shape.y.taps; ++y_tap) {
        if (const int64_t from_y = shape.y.source_at(is_forward, y, y_tap); from_y >= 0) {
          rows.push_back({((z_tap * shape.y.taps) + y_tap) * row_of_taps,
                          sources + ((top + from_y) * source_length())});
        }
      }
    }
  }

  const Geometry& shape;
  bool is_forward;
  const float* sources;
  // In numbers of the weight.
  int64_t row_of_taps;
};

}  // namespace

void walk_through(const FloatCall& call, const Geometry& shape, const LineTiles& tiles,
                  const float* sources, const float* targets,
                  const std::function<void(int64_t, const PlacedTile&)>& visit) {
  const Lines lines{shape, tiles.is_forward(), sources, shape.x.taps * tiles.widest()};
  const int64_t in_line = std::ssize(tiles.all());
  const int64_t count = lines.target_count() * in_line;
  const Pace of_sources(sources + (lines.reach() * lines.source_length()),
                        lines.source_count() * lines.source_length(), count, shape.inputs);
  const Pace of_targets(targets, lines.target_count() * lines.target_length(), count, shape.inputs);
  const int64_t shares = share_count(shape);
  const int64_t terms = shape.output_pixels() * shape.inputs * shape.taps;
  call.for_each(shares, call.task_count(terms / kTermsPerElement) > 1, [&](int64_t share) {
    std::vector<Row> rows;
    std::vector<PlacedRun> runs;
    const int64_t end = count * (share + 1) / shares;
    for (int64_t next = count * share / shares; next < end;) {
      const auto [line, first] = std::div(next, in_line);
      lines.find_rows(line, rows);
      for (const LineTile& tile :
           tiles.all().subspan(first, std::min(in_line - first, end - next))) {
        runs.resize(tile.runs->size() * rows.size());
        auto placed = runs.begin();
        for (const TapRun& run : *tile.runs) {
          for (const Row& row : rows) place(run, row, tile.first_source, *placed++);
        }
        ++next;
        visit(share, {tile, runs, (line * lines.target_length()) + tile.first_target,
                      of_sources.from(next), of_targets.from(next)});
      }
    }
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
