#pragma once

#include <deque>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "span/judge.h"
#include "span/routine/routine.h"

namespace spanwise {

// A routine whose cells are being filled in. The judge must outlive it, and is not used meanwhile.
class RoutineDraft {
 public:
  // A routine should have no more questions than this, so that the judge still remembers all their
  // answers when they are wanted.
  static constexpr size_t kMostCalls = Routine::kMostCells / 10;

  struct Place {
    size_t row = 0;
    size_t column = 0;
    size_t partner = 0;
  };

  // `outline` has its root, its columns and its rows' counts. Every cell begins open.
  RoutineDraft(Judge& judge, Routine outline);

  void Set(const Place& place, Routine::Cell cell);
  // Each question goes in its place, or if its answer is known, the verdict of that. No question
  // may be a sample with no seed. Returns how many are left open, since the routine has no room.
  size_t Ask(std::span<const Question> questions, std::span<const Place> places);

  // Has the judge's caller follow the routine, and gives the judge the answers. Adds the calls that
  // each column made to `calls`. Returns false if a server left its part undone. Call it once.
  bool Send(Visit* visit, std::span<int64_t> calls);

 private:
  struct Document {
    Judge::Frame frame;
    Wording wording;
    // What `wording` points into.
    std::string text;
    std::string before;
  };

  // Each gives none if there are too many.
  std::optional<size_t> HeadOf(const Judge::Cursor& cursor, const Place& place);
  std::optional<size_t> FormOf(const Asking& asking);
  std::optional<Routine::Cell> CellOf(const Judge::Cursor& cursor, const Asking& asking,
                                      const Place& place);
  void DropIdleRows();
  void ReadHeads();
  void LeaveOpenWhatCannotFit();

  Judge& judge_;
  Routine routine_;
  Caller::Parts parts_;
  // Beside each of the parts' heads, and each of the routine's prompts.
  std::deque<std::pair<Digest, Document>> documents_;
  std::vector<uint64_t> keys_;
  std::deque<Asking> askings_;
  size_t tail_tokens_ = 0;
  // By their lists: the columns of rows that have a head.
  std::vector<bool> has_head_;
  // For each row, its heads beyond the first in each column.
  std::vector<size_t> odd_heads_;

  std::unordered_map<Digest, size_t, Digest::Hash> head_numbers_;
  std::unordered_map<Digest, size_t, Digest::Hash> form_numbers_;
  // By the row and the head, and by a row's head and the call's key.
  std::unordered_map<Digest, size_t, Digest::Hash> row_heads_;
  std::unordered_map<Digest, size_t, Digest::Hash> prompt_numbers_;
};

}  // namespace spanwise
