#include "sql/grammar.h"

#include <algorithm>
#include <duckdb/main/database.hpp>
#include <duckdb/parser/expression/function_expression.hpp>
#include <duckdb/parser/grammar_extension.hpp>
#include <duckdb/parser/peg/compiled_grammar.hpp>
#include <duckdb/parser/peg/transformer/peg_transformer.hpp>
#include <utility>

namespace spanwise {
namespace {

constexpr const char* kGrammarName = "spanwise";
constexpr const char* kCallRule = "FunctionExpression";

// DuckDB's own transform of a call, followed by the renaming.
class RenamingProcess final : public duckdb::TransformProcess {
 public:
  RenamingProcess(duckdb::arena_ptr<TransformProcess> builtin,
                  const std::vector<std::string>& names)
      : builtin_(std::move(builtin)), names_(names) {}

  duckdb::TransformStep Resume(duckdb::arena_ptr<duckdb::TransformResultValue> child) override {
    duckdb::TransformStep step = builtin_->Resume(std::move(child));
    if (step.GetChild()) return step;
    auto result = step.TakeResult();
    const auto* call =
        duckdb::TryGetTransformResult<duckdb::unique_ptr<duckdb::ParsedExpression>>(*result);
    if (call && (*call)->GetExpressionClass() == duckdb::ExpressionClass::FUNCTION) {
      Rename((*call)->Cast<duckdb::FunctionExpression>());
    }
    return duckdb::TransformStep::Complete(std::move(result));
  }

 private:
  void Rename(duckdb::FunctionExpression& call) const {
    const duckdb::QualifiedName& written = call.GetQualifiedName();
    if (!written.Catalog().empty() || written.Schema() != "ai") return;
    const std::string name = duckdb::StringUtil::Lower(written.Name().GetIdentifierName());
    if (std::find(names_.begin(), names_.end(), name) == names_.end()) return;
    call.SetQualifiedName(duckdb::QualifiedName(duckdb::Identifier("ai_" + name)));
  }

  const duckdb::arena_ptr<TransformProcess> builtin_;
  const std::vector<std::string>& names_;
};

class DottedNames final : public duckdb::GrammarExtension {
 public:
  explicit DottedNames(std::vector<std::string> names)
      : GrammarExtension(kGrammarName, "Reads AI.NAME(...) as ai_NAME(...)"),
        names_(std::move(names)) {}

  duckdb::vector<duckdb::GrammarChange> GetChanges() const override {
    const auto transform = [names = names_, grammar = duckdb::CompiledGrammar::DefaultGrammar()](
                               duckdb::PEGTransformer& transformer, duckdb::ParseResult& parsed) {
      return transformer.MakeProcess<RenamingProcess>(
          grammar->GetRule(kCallRule)->StartTransform(transformer, parsed), names);
    };
    return {duckdb::GrammarChange::SetTransformProcess(kCallRule, transform)};
  }

 private:
  const std::vector<std::string> names_;
};

}  // namespace

void RegisterGrammar(duckdb::DatabaseInstance& database, std::vector<std::string> names) {
  duckdb::GrammarExtension::Register(database,
                                     duckdb::make_shared_ptr<DottedNames>(std::move(names)));
}

void UseGrammar(duckdb::ClientContext& context) {
  auto& active = context.config.active_grammar_extensions;
  if (std::find(active.begin(), active.end(), kGrammarName) != active.end()) return;
  active.emplace_back(kGrammarName);
  context.config.cached_grammar = context.db->GetParserCache().GetMatcher(context, active);
}

}  // namespace spanwise
