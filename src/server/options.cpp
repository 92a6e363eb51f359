#include "server/options.h"

#include <getopt.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <iostream>

#include "base/api_keys.h"
#include "base/error.h"

namespace spanwise {
namespace {

template <class Number>
void Read(const std::string& text, Number least, Number most, Number& number) {
  const char* end = text.data() + text.size();
  const auto [stop, failure] = std::from_chars(text.data(), end, number);
  if (stop != end || failure != std::errc() || number < least || number > most)
    throw Error("a whole number from ", least, " to ", FormatCount(most));
}

std::pair<std::string, std::string> Assignment(const std::string& text) {
  const size_t equals = text.find('=');
  if (equals == 0 || equals == text.npos) throw Error("a name, an equals sign and a value");
  return {text.substr(0, equals), text.substr(equals + 1)};
}

// A name may be a folder's path, and either may have an equals sign.
Listed Folder(const std::string& text) {
  std::error_code ignored;
  if (std::filesystem::is_directory(text, ignored)) return {text, text};
  for (size_t at = text.find('=', 1); at != text.npos; at = text.find('=', at + 1)) {
    if (std::filesystem::is_directory(text.substr(at + 1), ignored))
      return {text.substr(0, at), text.substr(at + 1)};
  }
  throw Error("a folder, or NAME=FOLDER; spanwise serve also takes Hugging Face names");
}

void AddOnce(Listed listed, std::vector<Listed>& all) {
  if (std::ranges::count(all, listed.name, &Listed::name) > 0) throw Error("a name of its own");
  all.push_back(std::move(listed));
}

void AddKey(const std::string& key, ServerOptions& options) {
  CheckApiKey(key);
  if (std::ranges::count(options.api_keys, key) == 0) options.api_keys.push_back(key);
}

struct Flag {
  const char* name;
  // Empty if it takes none.
  std::string_view value;
  std::string_view meaning;
  // Throws an Error that is a sentence, or else says what the value must be.
  void (*set)(ServerOptions&, const std::string&);
};

using Text = const std::string&;
constexpr std::array<Flag, 17> kFlags = {{
    {"model", "[NAME=]FOLDER", "A model to serve. The first is the default.",
     [](ServerOptions& o, Text v) { AddOnce(Folder(v), o.models); }},
    {"embedding-model", "[NAME=]FOLDER", "For embeddings and retrieval.",
     [](ServerOptions& o, Text v) { o.embedding_model = Folder(v); }},
    {"corpus", "NAME=FILE", "A corpus that queries may retrieve from.",
     [](ServerOptions& o, Text v) {
       AddOnce({Assignment(v).first, Assignment(v).second}, o.corpora);
     }},
    {"set", "NAME=VALUE", "Changes a setting.",
     [](ServerOptions& o, Text v) { o.settings.Set(Assignment(v).first, Assignment(v).second); }},
    {"host", "ADDRESS", "127.0.0.1 by default.", [](ServerOptions& o, Text v) { o.host = v; }},
    {"port", "N", "8000 by default. 0 takes a free one.",
     [](ServerOptions& o, Text v) { Read(v, 0, 65'535, o.port); }},
    {"api-key", "KEY", "A key to accept. Or else SPANWISE_API_KEY has them, between commas.",
     [](ServerOptions& o, Text v) { AddKey(v, o); }},
    {"no-auth", "", "Listen beyond loopback with no key.",
     [](ServerOptions& o, Text) { o.is_open = true; }},
    {"max-body", "BYTES", "Of a request: 32000000 by default.",
     [](ServerOptions& o, Text v) { Read<int64_t>(v, 1, 1'000'000'000, o.most_body_bytes); }},
    {"max-requests", "N", "In progress at once: 256 by default.",
     [](ServerOptions& o, Text v) { Read(v, 1, 1000, o.most_requests); }},
    {"max-prepared", "N", "Prepared statements for each key: 256 by default.",
     [](ServerOptions& o, Text v) { Read(v, 0, 100'000, o.most_prepared); }},
    {"idle-seconds", "N", "How long a connection may wait between requests: 75 by default.",
     [](ServerOptions& o, Text v) { Read(v, 1, 86'400, o.idle_seconds); }},
    {"patience-seconds", "N", "For a client to send a request, or to read on: 30 by default.",
     [](ServerOptions& o, Text v) { Read(v, 1, 86'400, o.patience_seconds); }},
    {"prepared-seconds", "N", "How long an unused prepared statement is kept: 3600 by default.",
     [](ServerOptions& o, Text v) { Read(v, 1, 1'000'000'000, o.prepared_seconds); }},
    {"drain-seconds", "N", "How long requests may go on after SIGTERM: 30 by default.",
     [](ServerOptions& o, Text v) { Read(v, 0, 86'400, o.drain_seconds); }},
    {"version", "", "Prints the version.", nullptr},
    {"help", "", "Prints this.", nullptr},
}};

void Print(std::string_view topic) {
  if (topic == "version") {
    std::cout << "spanwise-server " SPANWISE_VERSION "\n";
    return;
  }
  std::cout << "Usage: spanwise-server --model FOLDER [OPTION]...\n";
  for (const Flag& flag : kFlags)
    std::cout << "  --" << flag.name << " " << flag.value << "\n      " << flag.meaning << "\n";
}

void Complete(ServerOptions& options) {
  if (options.api_keys.empty()) {
    for (const std::string& key : ApiKeysInEnvironment()) AddKey(key, options);
  }
  Settings& settings = options.settings;
  if (options.models.empty()) throw Error("There is no model to serve. Give --model FOLDER.");
  for (const char* name : {"model", "embedding_model", "endpoint", "api_key"}) {
    if (settings.Get(name) != Settings().Get(name))
      throw Error("The server does not take the setting ", name, ". See --help.");
  }
  if (settings.kv_disk > 0 && options.api_keys.size() > 1)
    throw Error("kv_disk would share KV between API keys. Give one key, or leave kv_disk at 0.");
  settings.model = options.models[0].name;
  if (options.embedding_model) {
    settings.embedding_model = options.embedding_model->name;
    if (std::ranges::count(options.models, settings.embedding_model, &Listed::name) > 0)
      throw Error("--embedding-model needs a name of its own.");
  }
  settings.kv_sharers = static_cast<int>(options.models.size());
  settings.is_shared = true;
  settings.query.store_answers = StoreAnswers::kNone;
}

}  // namespace

std::optional<ServerOptions> ReadOptions(int count, char** arguments) {
  std::array<option, kFlags.size() + 1> known = {};
  std::ranges::transform(kFlags, known.begin(), [](const Flag& flag) {
    return option{flag.name, flag.value.empty() ? no_argument : required_argument};
  });
  ServerOptions options;
  int index = 0;
  for (int found = 0; (found = getopt_long(count, arguments, "+:", known.data(), &index)) != -1;) {
    if (found == ':') throw Error(arguments[optind - 1], " needs a value. See --help.");
    if (found != 0) throw Error("There is no option ", arguments[optind - 1], ". See --help.");
    const Flag& flag = kFlags.at(index);
    if (flag.set == nullptr) return Print(flag.name), std::nullopt;
    try {
      flag.set(options, optarg != nullptr ? optarg : "");
    } catch (const Error& wanted) {
      if (std::string_view(wanted.what()).ends_with('.')) throw;
      throw Error("--", flag.name, " takes ", wanted.what(), ", not ", Excerpt(optarg), ".");
    }
  }
  if (optind < count) throw Error("There is no option ", arguments[optind], ". See --help.");
  Complete(options);
  return options;
}

}  // namespace spanwise
