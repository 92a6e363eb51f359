#pragma once

#include <duckdb/common/types/data_chunk.hpp>

#include "span/reduction.h"
#include "sql/call.h"
#include "sql/query_run.h"
#include "sql/request.h"

namespace spanwise {

// The type of a call that is not one of AI.EMBED.
duckdb::LogicalType ResultTypeOf(const AiCall& call, const Request& request);

// Runs a scalar call for one chunk of rows, which go to the engine as one batch.
void AnswerChunk(const AiCall& call, QueryRun& run, const duckdb::DataChunk& arguments,
                 duckdb::Vector& result);

// Gives `take` the questions that AnswerChunk would ask, and the numbers of the rows that have any.
// Each of those has call.questions. Throws an Error for a bad row, whatever `on_error` says.
void ReadQuestions(
    const AiCall& call, QueryRun& run, const duckdb::DataChunk& arguments,
    const std::function<void(std::span<const size_t>, std::span<const Question>)>& take);

// What a call of AI.AGG or AI.REDUCE gives for each group.
std::vector<duckdb::Value> ReduceGroups(const AiCall& call, QueryRun& run,
                                        std::span<const Reduction::Texts> groups);

}  // namespace spanwise
