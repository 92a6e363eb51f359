#include "sql/run/gathering.h"

#include "sql/request.h"

namespace spanwise {

Gathering::Gathering(duckdb::ClientContext& context, QueryRun& run, const Expression& call)
    : run_(run),
      call_(*CallOf(call)),
      prompt_(*call.Cast<duckdb::BoundFunctionExpression>().GetChildren()[0]),
      prompts_(context, prompt_) {
  call_.cascade = &cascade_;
}

void Gathering::Add(duckdb::DataChunk& rows) {
  if (askings_.empty()) askings_ = Request(call_, {}).AskingsFor(run_.Open(call_.model), {});
  duckdb::Vector prompts(prompt_.GetReturnType());
  prompts_.ExecuteExpression(rows, prompts);
  PromptReader reader(*call_.context, prompts, rows.size(), call_.shape);
  for (size_t row = 0; row < rows.size(); ++row) {
    std::optional<Question> question = reader.Read(row);
    if (!question) continue;
    question->anchor = call_.anchor;
    question->asking = askings_.data();
    cascade_.Add(*question);
  }
}

void Gathering::Settle(size_t streams, Visit& visit) {
  const auto scorer_of = [&](const std::string& model) -> Cascade::Scorer {
    return [&](std::span<const Question> questions) {
      visit.MoveOn();
      return run_.Score(questions, {model, call_.on_error, &visit, true});
    };
  };
  const auto similarity = [&](std::span<const std::string_view> pairs) {
    run_.Check();
    return run_.Cosines(pairs, {"", OnError::kFail});
  };
  CascadeTargets targets = call_.targets;
  targets.risk /= static_cast<double>(streams);
  cascade_.Settle(targets,
                  call_.proxy.empty() ? Cascade::ByLikeness(similarity) : scorer_of(call_.proxy),
                  scorer_of(call_.model), call_.threshold);
}

}  // namespace spanwise
