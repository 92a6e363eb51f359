// What a route is given, and the routes. Each answers, or throws an Error or a Refusal.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/catalog.h"
#include "server/fields.h"
#include "server/http/connection.h"

namespace spanwise {

class AskSession;

struct Request {
  // Starts the count of its work.
  const std::shared_ptr<Tally>& Count(bool is_urgent, int64_t token_budget = 0);

  void Reply(const OrderedJson& json);
  // A server-sent event, and the end of those.
  void Event(const OrderedJson& json);
  void EndEvents();
  // A line of a worker's answer.
  void Line(const Json& json);

  Connection& connection;
  Catalog& catalog;
  // What an earlier request of the connection has left.
  std::shared_ptr<AskSession>& session;
  // Throws once the request should stop.
  Poll poll;
  Tenant* tenant = nullptr;
  // What follows the route's own path, decoded, and what follows the question mark.
  std::string rest;
  std::string_view parameters;
  std::string body;
  // Its work is what the tally, if it has one, has gained since `before`.
  std::shared_ptr<Tally> tally;
  Stats before;
  // An answer that is not streamed. It is sent once the request no longer counts as in progress.
  std::string reply;
  std::string_view reply_type = "application/json";
};

// As valid UTF-8.
std::string Dump(const OrderedJson& json);
// What opens OpenAI's completions and their chunks.
OrderedJson CompletionHead(std::string_view object, std::string_view model);
OrderedJson UsageOf(int64_t prompt_tokens, int64_t cached_tokens, int64_t completion_tokens);
const char* NameOf(FinishReason reason);

// The prompt of the field `messages`.
Piece ReadChat(Fields& fields, const Engine& engine);

void Chat(Request& request);
void Complete(Request& request);

void ListModels(Request& request);
void ShowModel(Request& request);
void Embed(Request& request);
void Tokenize(Request& request);
void Detokenize(Request& request);
void ReadLogits(Request& request);

void ExecuteQuery(Request& request);
void ExplainQuery(Request& request);
void PrepareQuery(Request& request);
void DropQuery(Request& request);

void DescribeModel(Request& request);
void AnswerQuestions(Request& request);
void AnswerCalls(Request& request);
void EmbedTokens(Request& request);

}  // namespace spanwise
