#include "server/service.h"

#include <strings.h>

#include <array>
#include <charconv>
#include <iostream>
#include <regex>
#include <typeinfo>

#include "server/http/listener.h"
#include "server/routes/routes.h"

asm(".pushsection .rodata\n"
    "kSpanwiseOpenApi:\n"
    ".incbin \"" SPANWISE_OPENAPI
    "\"\n"
    ".byte 0\n"
    ".popsection\n");
extern "C" [[gnu::visibility("hidden")]] const char kSpanwiseOpenApi[];

namespace spanwise {

struct Service::Route {
  std::string_view method;
  // One that ends in a slash takes a name after it.
  std::string_view path;
  // Null for /metrics.
  void (*answer)(Request&);

  bool needs_key() const { return path.starts_with("/v1/"); }
};

namespace {

void ShowHealth(Request& request) { request.Reply({{"status", "ok"}}); }

void ShowDescription(Request& request) { request.reply = kSpanwiseOpenApi; }

std::string Unescaped(std::string_view text) {
  std::string plain;
  for (size_t at = 0; at < text.size(); ++at) {
    uint8_t byte = 0;
    const char* digits = text.data() + at + 1;
    const bool is_escape = text[at] == '%' && at + 2 < text.size() &&
                           std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    plain += is_escape ? static_cast<char>(byte) : text[at];
    at += is_escape ? 2 : 0;
  }
  return plain;
}

std::string_view KeyOf(const Connection& connection) {
  constexpr std::string_view kScheme = "Bearer ";
  const std::string_view given = connection.Header("Authorization").value_or("");
  const bool has_scheme = given.size() > kScheme.size() &&
                          strncasecmp(given.data(), kScheme.data(), kScheme.size()) == 0;
  return has_scheme ? given.substr(kScheme.size()) : "";
}

OrderedJson ErrorOf(const Refusal& refusal) {
  const auto or_null = [](const std::string& text) {
    return text.empty() ? OrderedJson() : OrderedJson(text);
  };
  const char* type = refusal.status >= Status::kInternal       ? "server_error"
                     : refusal.status == Status::kTooMany      ? "rate_limit_error"
                     : refusal.status == Status::kUnauthorized ? "authentication_error"
                                                               : "invalid_request_error";
  return {{"error",
           {{"message", refusal.message},
            {"type", type},
            {"param", or_null(refusal.param)},
            {"code", or_null(refusal.code)}}}};
}

// Of the exception that is being handled.
Refusal RefusalOfThrown() {
  try {
    throw;
  } catch (const Refusal& refusal) {
    return refusal;
  } catch (const Error& error) {
    return {Status::kBadRequest, error.what()};
  } catch (const Json::exception& error) {
    return {Status::kBadRequest, "The request is malformed: " + Describe(error) + "."};
  } catch (const std::bad_alloc&) {
    return {Status::kUnavailable, "The server is out of memory."};
  } catch (const std::exception& error) {
    // Its message could quote the prompt, so only the client gets that.
    std::cerr << Concatenate("A request failed with ", typeid(error).name(), ".\n");
    return {Status::kInternal, Concatenate("The server failed: ", error.what(), ".")};
  }
}

void Report(const Refusal& refusal, std::string_view method, Request& request) {
  Connection& connection = request.connection;
  if (!connection.is_streaming()) {
    const std::string headers =
        refusal.status == Status::kTooMany        ? "Retry-After: 1\r\n"
        : refusal.status == Status::kUnauthorized ? "WWW-Authenticate: Bearer\r\n"
        : refusal.status == Status::kWrongMethod  ? Concatenate("Allow: ", method, "\r\n")
                                                  : "";
    return connection.Send(refusal.status, "application/json", Dump(ErrorOf(refusal)), headers);
  }
  if (!connection.target().starts_with("/v1/worker/")) {
    request.Event(ErrorOf(refusal));
  } else if (refusal.status != Status::kUnavailable) {
    // An answer that just stops makes the client take its work elsewhere.
    request.Line({{"error", refusal.message}});
  }
  connection.EndStream();
}

}  // namespace

const Service::Route& Service::Find(Request& request) {
  static constexpr std::array<Route, 19> kRoutes = {{
      {"GET", "/health", ShowHealth},
      {"GET", "/metrics", nullptr},
      {"GET", "/openapi.json", ShowDescription},
      {"GET", "/v1/models", ListModels},
      {"GET", "/v1/models/", ShowModel},
      {"POST", "/v1/chat/completions", Chat},
      {"POST", "/v1/completions", Complete},
      {"POST", "/v1/embeddings", Embed},
      {"POST", "/v1/tokenize", Tokenize},
      {"POST", "/v1/detokenize", Detokenize},
      {"POST", "/v1/logits", ReadLogits},
      {"POST", "/v1/query/execute", ExecuteQuery},
      {"POST", "/v1/query/explain", ExplainQuery},
      {"POST", "/v1/query/prepare", PrepareQuery},
      {"DELETE", "/v1/query/prepare/", DropQuery},
      {"POST", "/v1/worker/model", DescribeModel},
      {"POST", "/v1/worker/ask", AnswerQuestions},
      {"POST", "/v1/worker/calls", AnswerCalls},
      {"POST", "/v1/worker/embed", EmbedTokens},
  }};
  const std::string_view target = request.connection.target();
  const std::string_view path = target.substr(0, target.find('?'));
  request.parameters = target.substr(std::min(path.size() + 1, target.size()));
  for (const Route& route : kRoutes) {
    if (route.path.ends_with('/') ? !path.starts_with(route.path) : path != route.path) continue;
    request.rest = Unescaped(path.substr(route.path.size()));
    return route;
  }
  throw Refusal(Status::kNotFound, "There is no route " + Excerpt(path) + ". See /openapi.json.");
}

// A page can post plain text to any address, and can make a name of its own stand for loopback.
void Service::RefuseBrowsers(const Connection& connection) const {
  if (connection.Header("Origin") || connection.Header("Sec-Fetch-Site").value_or("none") != "none")
    throw Refusal(Status::kForbidden, "The server takes no requests from web pages.");
  if (!is_loopback_ || !catalog_.options().api_keys.empty()) return;
  static const std::regex own(R"((localhost|127(\.\d{1,3}){3}|\[::1\])(:\d{1,5})?)",
                              std::regex::icase);
  if (!std::regex_match(std::string(connection.Header("Host").value_or("localhost")), own)) {
    throw Refusal(Status::kForbidden,
                  "With no API key, the server answers only to localhost and its addresses.");
  }
}

void Service::Admit(const Route& route, Request& request) {
  const Connection& connection = request.connection;
  RefuseBrowsers(connection);
  if (connection.method() != route.method)
    throw Refusal(Status::kWrongMethod, Concatenate("The route takes ", route.method, "."));
  if (connection.is_draining()) throw Refusal(Status::kUnavailable, "The server is stopping.");
  if (!route.needs_key()) return;
  request.tenant = catalog_.FindTenant(KeyOf(connection));
  if (request.tenant == nullptr) {
    throw Refusal(Status::kUnauthorized,
                  "The API key is missing or wrong. Send it as Authorization: Bearer KEY.",
                  "invalid_api_key");
  }
}

void Service::Answer(Request& request) {
  const Stopwatch watch;
  Connection& connection = request.connection;
  Route route = {"", "none"};
  std::optional<Refusal> refusal;
  int slots = 0;
  try {
    connection.ReadHead();
    route = Find(request);
    // A proxy may have given the connection to someone else.
    if (route.answer != AnswerQuestions) request.session.reset();
    Admit(route, request);
    slots = route.method == "POST" ? 1 : 0;
    const int most = catalog_.options().most_requests;
    if ((requests_ += slots) > most && slots > 0) {
      throw Refusal(Status::kTooMany,
                    Concatenate("The server has ", most, " requests in progress."),
                    "too_many_requests");
    }
    if (slots > 0) request.body = connection.ReadBody();
    if (route.answer != nullptr) {
      route.answer(request);
    } else {
      request.reply = metrics_.Show(catalog_, requests_);
      request.reply_type = "text/plain; version=0.0.4";
    }
  } catch (...) {
    refusal = RefusalOfThrown();
  }
  requests_ -= slots;
  Stats work = request.tally ? request.tally->Snapshot().Since(request.before) : Stats();
  if (request.before.first_token_seconds > 0) work.first_token_seconds = 0;
  metrics_.Add(route.path, refusal ? refusal->status : Status::kOk, watch.Seconds(), work);
  if (!refusal && connection.is_streaming()) return connection.EndStream();
  if (!refusal) return connection.Send(Status::kOk, request.reply_type, request.reply);
  if (refusal->status == Status::kClientLeft) throw Refusal(*refusal);
  Report(*refusal, route.method, request);
}

void Service::Serve(Connection& connection) {
  std::shared_ptr<AskSession> session;
  try {
    while (connection.AwaitRequest()) {
      Request request = {connection, catalog_, session, [&] { connection.Check(); }};
      Answer(request);
    }
  } catch (const std::exception&) {
    // The client has left, or there is no memory to answer it with.
  }
}

std::string Service::TurnAway() {
  const std::string body =
      Dump(ErrorOf({Status::kTooMany,
                    "The server has " + FormatCount(Listener::kMostConnections) + " connections.",
                    "too_many_connections"}));
  return Concatenate("HTTP/1.1 429 Too Many Requests\r\nContent-Type: application/json\r\n",
                     "Retry-After: 1\r\nConnection: close\r\nContent-Length: ", body.size(),
                     "\r\n\r\n", body);
}

}  // namespace spanwise
