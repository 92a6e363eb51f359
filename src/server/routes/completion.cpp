#include "server/routes/completion.h"

#include <algorithm>

#include "span/decoding/constrained.h"
#include "span/remote/spread.h"
#include "span/run/dispatcher.h"
#include "span/run/stops.h"
#include "text/unicode.h"

namespace spanwise {
namespace {

struct Choice {
  size_t index = 0;
  std::string echo;
  Settler settler;
  std::vector<Token> tokens;
  std::vector<TokenOdds> odds;
  // What has been sent: its bytes, and the tokens that have odds with their bytes and characters.
  bool is_begun = false;
  size_t sent_bytes = 0;
  size_t sent_tokens = 0;
  size_t token_bytes = 0;
  size_t token_characters = 0;
};

class Answering {
 public:
  Answering(const Completion& completion, Request& request)
      : wanted_(completion),
        request_(request),
        engine_(*completion.engine),
        head_(CompletionHead(!completion.is_chat  ? "text_completion"
                             : completion.streams ? "chat.completion.chunk"
                                                  : "chat.completion",
                             engine_.settings().model)),
        choices_(completion.prompts.size() * completion.choices),
        dispatcher_(request.Count(choices_.size() <= kMostUrgentCalls), request.poll) {
    if (wanted_.streams_usage) head_["usage"] = nullptr;
  }

  void Run() {
    int64_t prompt_tokens = 0;
    int64_t cached_tokens = 0;
    for (size_t index = 0; const Completion::Prompt& prompt : wanted_.prompts) {
      const Context context = engine_.Root(request_.tenant->engine.tenant()).Extend(prompt.tokens);
      prompt_tokens += context.size();
      // Only KV is cached, so the last token is always read again.
      cached_tokens += context.size() - std::max<int64_t>(context.Missing(), 1);
      for (int number = 0; number < wanted_.choices; ++number, ++index) {
        choices_[index] = {index, prompt.echo, Settler(wanted_.stop)};
        Start(choices_[index], context,
              HashPair(wanted_.seed ? *wanted_.seed : RandomBits(), number));
      }
    }
    while (!dispatcher_.idle()) dispatcher_.Turn();
    head_["choices"] = std::move(whole_);
    head_["usage"] = UsageOf(prompt_tokens, cached_tokens, completion_tokens_);
    if (!wanted_.streams) return request_.Reply(head_);
    if (wanted_.streams_usage) request_.Event(head_);
    request_.EndEvents();
  }

 private:
  void Start(Choice& choice, const Context& context, uint64_t seed) {
    const auto pages = static_cast<int>(std::max<int64_t>(engine_.Pages() - context.size(), 1));
    const auto room = static_cast<int>(engine_.config().context_length - context.size());
    const int most = wanted_.max_tokens.value_or(std::min(kDefaultChatTokens, pages));
    Job job = {0, context};
    if (wanted_.language) {
      job.task = Constrain(engine_.tokenizer(), {wanted_.language, std::clamp(room, 0, most),
                                                 wanted_.temperature, seed, true, shaping_});
    } else {
      job.task = Generate{most,
                          wanted_.temperature,
                          seed,
                          wanted_.ignores_end,
                          wanted_.streams,
                          StopTest(engine_.tokenizer(), wanted_.stop),
                          shaping_};
    }
    try {
      dispatcher_.Add(engine_, std::move(job),
                      [this, &choice, most = std::min(room, most)](Outcome outcome) {
                        if (wanted_.language) return TakeWhole(choice, outcome, most);
                        if (outcome.partial) return TakeToken(choice, std::move(outcome));
                        TakeEnd(choice, std::move(outcome));
                      });
    } catch (const Error& cause) {
      throw Refusal(Status::kBadRequest, Concatenate("Cannot run the request: ", cause.what(), "."),
                    "context_length_exceeded", wanted_.is_chat ? "messages" : "prompt");
    }
  }

  void TakeWhole(Choice& choice, const Outcome& outcome, int most) {
    const bool is_cut = outcome.finish_reason == FinishReason::kLength;
    completion_tokens_ += is_cut ? most : std::ssize(engine_.tokenizer().Encode(outcome.text));
    Give(choice, outcome.text, nullptr, NameOf(outcome.finish_reason));
  }

  void TakeToken(Choice& choice, Outcome outcome) {
    choice.tokens.push_back(outcome.tokens[0]);
    if (!outcome.odds.empty()) choice.odds.push_back(std::move(outcome.odds[0]));
    const std::string piece = choice.settler.Add(engine_.tokenizer().Bytes(outcome.tokens[0]));
    if (piece.empty() && choice.is_begun) return;
    choice.sent_bytes += piece.size();
    Give(choice, piece,
         NewOdds(choice, choice.settler.holds_back() ? choice.sent_bytes : piece.npos), nullptr);
  }

  void TakeEnd(Choice& choice, Outcome outcome) {
    choice.tokens = std::move(outcome.tokens);
    choice.odds = std::move(outcome.odds);
    completion_tokens_ += std::ssize(choice.tokens);
    const std::string all = engine_.tokenizer().Decode(choice.tokens);
    const std::string text = Settled(all, wanted_.stop, true);
    Give(choice, text.substr(std::min(choice.sent_bytes, text.size())),
         NewOdds(choice, text.size() < all.size() ? text.size() : text.npos),
         NameOf(outcome.finish_reason));
  }

  OrderedJson Spelled(Token token, float odds) const {
    const std::string_view bytes = engine_.tokenizer().Bytes(token);
    return {{"token", RepairUtf8(std::string(bytes))},
            {"logprob", odds},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  }

  // Of the tokens that have not been sent, and begin before the byte `end`.
  OrderedJson NewOdds(Choice& choice, size_t end) const {
    if (!wanted_.shaping.top_odds) return nullptr;
    const OrderedJson none = OrderedJson::array();
    OrderedJson all = wanted_.is_chat ? OrderedJson{{"content", none}, {"refusal", nullptr}}
                                      : OrderedJson{{"tokens", none},
                                                    {"token_logprobs", none},
                                                    {"top_logprobs", none},
                                                    {"text_offset", none}};
    for (; choice.sent_tokens < choice.tokens.size() && choice.token_bytes < end;
         ++choice.sent_tokens) {
      const Token token = choice.tokens[choice.sent_tokens];
      const TokenOdds& odds = choice.odds[choice.sent_tokens];
      OrderedJson own = Spelled(token, odds.drawn);
      OrderedJson top = wanted_.is_chat ? OrderedJson::array() : OrderedJson::object();
      for (const auto& [other, its_odds] : odds.top) {
        OrderedJson spelled = Spelled(other, its_odds);
        // Of tokens that are spelled alike, the likeliest stays.
        if (!wanted_.is_chat) top.emplace(spelled["token"].get<std::string>(), its_odds);
        if (wanted_.is_chat) top.push_back(std::move(spelled));
      }
      if (wanted_.is_chat) {
        own["top_logprobs"] = std::move(top);
        all["content"].push_back(std::move(own));
      } else {
        all["tokens"].push_back(own["token"]);
        all["token_logprobs"].push_back(odds.drawn);
        all["top_logprobs"].push_back(std::move(top));
        all["text_offset"].push_back(choice.token_characters);
      }
      const std::string_view bytes = engine_.tokenizer().Bytes(token);
      choice.token_bytes += bytes.size();
      choice.token_characters +=
          std::ranges::count_if(bytes, [](char c) { return (c & 0xC0) != 0x80; });
    }
    return all;
  }

  // `reason` is null until the choice ends.
  void Give(Choice& choice, const std::string& piece, OrderedJson odds, const OrderedJson& reason) {
    const bool is_first = !std::exchange(choice.is_begun, true);
    OrderedJson entry = {
        {"index", choice.index}, {"logprobs", std::move(odds)}, {"finish_reason", reason}};
    if (!wanted_.is_chat) {
      entry["text"] = is_first ? choice.echo + piece : piece;
    } else if (!wanted_.streams) {
      entry["message"] = {{"role", "assistant"}, {"content", piece}, {"refusal", nullptr}};
    } else {
      entry["delta"] = {{"content", piece}};
      // As with OpenAI, a choice opens with a chunk that has its role and no text.
      if (is_first)
        Send({{"index", choice.index},
              {"delta", {{"role", "assistant"}, {"content", ""}}},
              {"logprobs", nullptr},
              {"finish_reason", nullptr}});
    }
    if (wanted_.streams) return Send(std::move(entry));
    whole_[choice.index] = std::move(entry);
  }

  void Send(OrderedJson entry) {
    head_["choices"] = OrderedJson::array({std::move(entry)});
    request_.Event(head_);
  }

  const Completion& wanted_;
  Request& request_;
  Engine& engine_;
  OrderedJson head_;
  const std::shared_ptr<const Shaping> shaping_ =
      wanted_.shaping == Shaping() ? nullptr : std::make_shared<Shaping>(wanted_.shaping);
  std::vector<Choice> choices_;
  OrderedJson whole_ = OrderedJson::array();
  int64_t completion_tokens_ = 0;
  Dispatcher dispatcher_;
};

}  // namespace

void RunCompletion(const Completion& completion, Request& request) {
  Answering(completion, request).Run();
}

}  // namespace spanwise
