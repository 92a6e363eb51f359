// Some stages of a program, for some rows, as a routine whose cells are not filled in yet.
#pragma once

#include <set>
#include <span>
#include <vector>

#include "sql/remote/translator.h"
#include "sql/run/program.h"

namespace spanwise {

// What a running program has, beside its rows.
struct Stages {
  Workplace& place;
  const Program& program;
  std::span<Partners* const> sides;
  // The stages that have proved unfit for a routine.
  std::set<size_t>& unsuited;
  // One for each stage.
  std::vector<Conjunction*> conditions;
};

struct Outline {
  // The partners of one join.
  struct Level {
    size_t stage = 0;
    const Partners* partners = nullptr;
    // Where their columns begin.
    size_t first_input = 0;
    // For each row.
    std::vector<std::span<const duckdb::sel_t>> candidates;
  };
  struct Source : Translator::Source {
    size_t stage = 0;
    // That it is part of, if any.
    const Predicate* predicate = nullptr;
    // Whether no later source is read for a row or pair of which it is not true.
    bool narrows = false;
  };

  // Of the stages from `begin` on, up to `most` or to the first that a routine cannot take.
  static Outline Of(const Stages& stages, size_t begin, size_t most, duckdb::DataChunk& rows);

  // The rows `numbers` as a source's expression reads them, each with its partner at that level.
  Rows InputsFor(const Translator::Source& source, duckdb::DataChunk& rows,
                 const RowNumbers& numbers, const RowNumbers& partners) const;

  Routine routine;
  std::string model;
  // The first is the rows' own, and has no partners.
  std::vector<Level> levels = {{}};
  std::vector<Source> sources;
  // The first stage that it leaves out.
  size_t end = 0;
};

}  // namespace spanwise
