#include "backend/cuda/attention_plan.h"

#include <algorithm>

#include "backend/cuda/compaction.h"

namespace spanwise::cuda {
namespace {

// A shorter part would spend more on its queries and its partial result than on its tokens.
constexpr int kFewestPartTiles = 4;

// Neighbouring rows of one chunk.
struct Piece {
  const std::vector<Extent>* context;
  int first_row;
  int rows;
  // How many tokens its first row and its last attend to.
  int least_visible;
  int most_visible;
};

// Rows that go through the KV together, and the tokens at the start that they all attend to.
struct Band {
  std::vector<Piece> pieces;
  int rows = 0;
  int shared = 0;

  void Add(const Piece& piece, int common) {
    shared = std::min(pieces.empty() ? piece.least_visible : std::min(shared, common),
                      piece.least_visible);
    rows += piece.rows;
    pieces.push_back(piece);
  }

  int Tokens() const {
    int tokens = shared;
    for (const Piece& piece : pieces) tokens += piece.most_visible - shared;
    return tokens;
  }
  int Tiles() const { return DivideUp(Tokens(), kTileTokens); }
  // Loading a tile takes about as long as two warps' arithmetic on it.
  int Cost(int group) const { return Tiles() * (2 + DivideUp(rows * group, kWarp)); }
};

class Planner {
 public:
  Planner(std::span<const Chunk> chunks, int group) : chunks_(chunks), group_(group) {
    for (const Chunk& chunk : chunks) {
      const std::vector<Extent>& context = contexts_.emplace_back(Joined(chunk.context));
      int size = 0;
      for (const Extent& extent : context) size += extent.count;
      sizes_.push_back(size);
      first_rows_.push_back(static_cast<int>(work_.rows.size()));
      for (int position = chunk.position;
           const Extent& own : Slice(context, size - chunk.rows, size)) {
        for (int i = 0; i < own.count; ++i) work_.rows.push_back({position++, own.first + i});
      }
    }
  }

  AttentionWork Tasks(int wanted, int spare_pages) && {
    if (spare_pages > 0) work_.copied = Compact(chunks_, BandRows(), spare_pages, contexts_);
    const std::vector<Band> bands = Bands();
    int64_t tiles = 0;
    for (const Band& band : bands) tiles += band.Tiles();
    const auto most =
        static_cast<int>(std::max<int64_t>(kFewestPartTiles, DivideUp(tiles, wanted)));
    int slot = 0;
    for (const Band& band : bands) {
      const int first_run = List(band, true);
      const int parts = DivideUp(band.Tiles(), most);
      if (parts > 1) work_.merges.push_back({band.pieces[0].first_row, band.rows, slot, parts});
      for (int part = 0; part < parts; ++part) {
        const auto edge = [&](int64_t i) {
          return static_cast<int>(band.Tiles() * i / parts) * kTileTokens;
        };
        AddTask(band, first_run, edge(part), edge(part + 1)).slot = parts > 1 ? slot++ : -1;
      }
    }
    std::ranges::stable_sort(work_.tasks, std::greater(), [&](const AttentionTask& task) {
      return work_.segments[task.first_segment + task.segments - 1].end -
             work_.segments[task.first_segment].begin;
    });
    return std::move(work_);
  }

  AttentionWork Surveys() && {
    for (int chunk = 0, first_sum = 0; chunk < std::ssize(chunks_);
         first_sum += chunks_[chunk++].surveyed) {
      for (int row = 0; chunks_[chunk].surveyed > 0 && row < chunks_[chunk].rows;
           row += BandRows()) {
        const Band band = Alone(PieceOf(chunk, row, BandRows()));
        AttentionTask& task = AddTask(band, List(band, false), 0, band.Tokens());
        task.first_sum = first_sum;
        task.sums = chunks_[chunk].surveyed;
      }
    }
    return std::move(work_);
  }

 private:
  int BandRows() const { return kBlockQueries / group_; }

  Piece PieceOf(int index, int first, int most_rows) const {
    const Chunk& chunk = chunks_[index];
    const int rows = std::min(most_rows, chunk.rows - first);
    const int before = sizes_[index] - chunk.rows + first;
    return {&contexts_[index], first_rows_[index] + first, rows, before + 1, before + rows};
  }

  static Band Alone(const Piece& piece) {
    Band band;
    band.Add(piece, 0);
    return band;
  }

  // A chunk's first rows join the band before if that costs less than a band of their own would.
  std::vector<Band> Bands() const {
    std::vector<Band> bands;
    for (int chunk = 0; chunk < std::ssize(chunks_); ++chunk) {
      int row = 0;
      if (!bands.empty() && bands.back().rows < BandRows()) {
        const Piece piece = PieceOf(chunk, 0, BandRows() - bands.back().rows);
        Band joined = bands.back();
        joined.Add(piece, CommonPages(contexts_[chunk - 1], contexts_[chunk]));
        if (joined.Cost(group_) < bands.back().Cost(group_) + Alone(piece).Cost(group_)) {
          bands.back() = std::move(joined);
          row = piece.rows;
        }
      }
      for (; row < chunks_[chunk].rows; row += BandRows())
        bands.push_back(Alone(PieceOf(chunk, row, BandRows())));
    }
    return bands;
  }

  // Adds the runs of the band's list, and returns the first. The shared tokens may stand in any
  // order, and in that of their shifts the queries are rotated least often.
  int List(const Band& band, bool may_reorder) {
    std::vector<Extent> list = Slice(*band.pieces[0].context, 0, band.shared);
    if (may_reorder) std::ranges::stable_sort(list, std::greater(), &Extent::shift);
    for (int begin = band.shared; const Piece& piece : band.pieces) {
      AppendSlice(*piece.context, band.shared, piece.most_visible, 0, list);
      for (int i = 0; i < piece.rows; ++i) {
        AttentionRow& row = work_.rows[piece.first_row + i];
        row.own_begin = begin;
        row.own_end = begin + std::min(piece.least_visible + i, piece.most_visible) - band.shared;
      }
      begin += piece.most_visible - band.shared;
    }
    const auto first = static_cast<int>(work_.runs.size());
    for (int begin = 0; const Extent& extent : Joined(list)) {
      work_.runs.push_back({begin + extent.count, extent.first - begin});
      shifts_.push_back(extent.shift);
      begin += extent.count;
    }
    return first;
  }

  // For the tokens [from, to) of the list that was added last.
  AttentionTask& AddTask(const Band& band, int first_run, int from, int to) {
    std::vector<Segment>& segments = work_.segments;
    const auto first = static_cast<int>(segments.size());
    for (int run = first_run, begin = 0; run < std::ssize(work_.runs) && begin < to;
         begin = work_.runs[run++].end) {
      const int end = std::min(work_.runs[run].end, to);
      if (end <= from) continue;
      if (std::ssize(segments) > first && segments.back().shift == shifts_[run]) {
        segments.back().end = end;
      } else {
        segments.push_back({run, std::max(begin, from), end, shifts_[run]});
      }
    }
    return work_.tasks.emplace_back(AttentionTask{band.pieces[0].first_row, band.rows, band.shared,
                                                  first,
                                                  static_cast<int>(segments.size()) - first});
  }

  const std::span<const Chunk> chunks_;
  const int group_;
  // Of each chunk.
  std::vector<std::vector<Extent>> contexts_;
  std::vector<int> sizes_;
  std::vector<int> first_rows_;
  // Of each run.
  std::vector<int> shifts_;
  AttentionWork work_;
};

}  // namespace

// Two blocks run at once on a processor, and two rounds of them even out.
int WantedTasks(int processors, int kv_heads) { return DivideUp(4 * processors, kv_heads); }

AttentionWork PlanTasks(std::span<const Chunk> chunks, int group, int wanted_tasks,
                        int spare_pages) {
  return Planner(chunks, group).Tasks(wanted_tasks, spare_pages);
}

AttentionWork PlanSurveys(std::span<const Chunk> chunks, int group) {
  return Planner(chunks, group).Surveys();
}

}  // namespace spanwise::cuda
