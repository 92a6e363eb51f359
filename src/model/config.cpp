#include "model/config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "backend/tensor_view.h"
#include "base/error.h"
#include "base/json.h"

namespace spanwise {
namespace {

// How a family differs from Llama, and what `transformers` assumes where its config is silent.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  int default_context = 2048;
  int default_head_width = 0;  // 0: the width, divided among the heads.
  bool always_qkv_bias = false;
  bool head_norms = false;
  bool multipliers = false;
};

constexpr std::array kFamilies = {
    Family{"llama", "LlamaForCausalLM"},
    Family{"granite", "GraniteForCausalLM", 2048, 0, false, false, true},
    Family{"qwen2", "Qwen2ForCausalLM", 32768, 0, true},
    Family{"qwen3", "Qwen3ForCausalLM", 32768, 128, false, true},
};

// A JSON object whose errors name its file and the key.
class Fields {
 public:
  Fields(Json json, std::string file) : json_(std::move(json)), file_(std::move(file)) {
    if (!json_.is_object()) throw Error(file_, " does not hold a JSON object.");
  }

  bool Has(const char* key) const { return json_.contains(key) && !json_[key].is_null(); }

  template <class T>
  T Get(const char* key, const T& absent) const {
    try {
      return Has(key) ? json_[key].get<T>() : absent;
    } catch (const Json::exception&) {
      Refuse(key, "has the wrong type");
    }
  }

  // With no `absent`, the key is required.
  double Positive(const char* key, double absent = 0) const {
    if (!Has(key) && absent == 0) throw Error(file_, " has no ", key, ".");
    const double number = Get(key, absent);
    if (number <= 0) Refuse(key, "must be above 0");
    return number;
  }

  int Size(const char* key, int most, int absent = 0) const {
    const double size = Positive(key, absent);
    if (size > most || size != std::floor(size)) {
      Refuse(key, "must be a whole number up to " + FormatCount(most));
    }
    return static_cast<int>(size);
  }

  template <class T>
  void Require(const char* key, const T& supported) const {
    if (Get(key, supported) != supported) Refuse(key, "is not supported");
  }

  Fields Object(const char* key) const {
    return {Get(key, Json::object()), key + (" in " + file_)};
  }

  [[noreturn]] void Refuse(const char* key, const std::string& cause) const {
    const std::string value = json_.value(key, Json()).dump(-1, ' ', true);
    throw Error("In ", file_, ", ", key, " = ", value.substr(0, 80), " ", cause, ".");
  }

 private:
  Json json_;
  std::string file_;
};

Fields ReadFields(const std::filesystem::path& file) { return {ReadJsonFile(file), file.string()}; }

const Family& FindFamily(const Fields& fields) {
  for (const Family& family : kFamilies) {
    if (fields.Get<std::string>("model_type", "") == family.model_type) {
      fields.Require("architectures", std::vector{std::string(family.architecture)});
      return family;
    }
  }
  fields.Refuse("model_type", "is not a supported model family: those are " +
                                  ListOf(kFamilies, &Family::model_type));
}

// Llama 3 slows the frequencies whose waves are longer than its first context, keeps the short
// ones, and blends those between.
float StretchAsLlama3(float frequency, const Fields& rope) {
  const double low = rope.Positive("low_freq_factor");
  const double high = rope.Positive("high_freq_factor");
  if (high <= low) rope.Refuse("high_freq_factor", "must be above low_freq_factor");
  const double waves =
      rope.Positive("original_max_position_embeddings") * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp((waves - low) / (high - low), 0.0, 1.0);
  return static_cast<float>(frequency * (kept + (1 - kept) / rope.Positive("factor")));
}

std::vector<float> RopeFrequencies(const Fields& fields, int head_width) {
  const Fields rope =
      fields.Object(fields.Has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const char* type_key = rope.Has("rope_type") ? "rope_type" : "type";
  const auto type = rope.Get<std::string>(type_key, "default");
  if (type != "default" && type != "llama3") rope.Refuse(type_key, "is not supported");
  for (const Fields* holder : {&fields, &rope}) holder->Require("partial_rotary_factor", 1.0);
  const double theta = rope.Positive("rope_theta", fields.Positive("rope_theta", 10000));

  std::vector<float> frequencies;
  for (int i = 0; i < head_width; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(head_width);
    const float frequency = 1 / static_cast<float>(std::pow(theta, double{exponent}));
    frequencies.push_back(type == "llama3" ? StretchAsLlama3(frequency, rope) : frequency);
  }
  return frequencies;
}

void AddEndTokens(const Fields& fields, std::vector<Token>& tokens) {
  if (fields.Get("eos_token_id", Json()).is_number()) {
    tokens.push_back(fields.Get<Token>("eos_token_id", 0));
    return;
  }
  for (const Token token : fields.Get("eos_token_id", std::vector<Token>()))
    tokens.push_back(token);
}

void RefuseWhatWeCannotCompute(const Fields& fields) {
  fields.Require<std::string>("hidden_act", "silu");
  fields.Require("mlp_bias", false);
  fields.Require("use_sliding_window", false);
  if (fields.Has("quantization_config")) {
    const Fields scheme = fields.Object("quantization_config");
    if (scheme.Get<std::string>("quant_method", "") != "fp8" ||
        scheme.Get("weight_block_size", Json()) != Json{kScaleBlock, kScaleBlock}) {
      fields.Refuse("quantization_config", "is not supported: only fp8 in blocks of 128 by 128 is");
    }
    scheme.Require<std::string>("activation_scheme", "dynamic");
  }
  for (const std::string& type : fields.Get("layer_types", std::vector<std::string>())) {
    if (type != "full_attention") fields.Refuse("layer_types", "is not supported");
  }
}

}  // namespace

int64_t ModelConfig::LayerWeights() const {
  return int64_t{layers} * width * (2 * (heads + kv_heads) * head_width + 3 * mlp_width);
}

ModelConfig ReadModelConfig(const std::filesystem::path& folder) {
  if (std::error_code failure; !std::filesystem::is_directory(folder, failure)) {
    throw Error("There is no model folder ", folder.string(), ".");
  }
  const Fields fields = ReadFields(folder / "config.json");
  const Family& family = FindFamily(fields);
  RefuseWhatWeCannotCompute(fields);

  ModelConfig config;
  config.layers = fields.Size("num_hidden_layers", 1024);
  config.width = fields.Size("hidden_size", 1 << 16);
  config.mlp_width = fields.Size("intermediate_size", 1 << 18);
  config.heads = fields.Size("num_attention_heads", 1024);
  config.kv_heads = fields.Size("num_key_value_heads", 1024, config.heads);
  config.head_width = fields.Size(
      "head_dim", 1024,
      family.default_head_width > 0 ? family.default_head_width : config.width / config.heads);
  config.vocabulary = fields.Size("vocab_size", 1 << 22);
  config.context_length = fields.Size("max_position_embeddings", 1 << 24, family.default_context);
  if (config.heads % config.kv_heads != 0) {
    fields.Refuse("num_key_value_heads", "must divide num_attention_heads");
  }
  if (config.head_width % 2 != 0) fields.Refuse("head_dim", "must be even");

  config.tied_embedding = fields.Get("tie_word_embeddings", false);
  config.output_bias = !family.always_qkv_bias && fields.Get("attention_bias", false);
  config.qkv_bias = family.always_qkv_bias || config.output_bias;
  config.head_norms = family.head_norms;
  config.norm_epsilon = static_cast<float>(fields.Positive("rms_norm_eps", 1e-6));
  config.attention_scale = static_cast<float>(1 / std::sqrt(config.head_width));
  if (family.multipliers) {
    config.embedding_scale = static_cast<float>(fields.Positive("embedding_multiplier", 1));
    config.attention_scale = static_cast<float>(fields.Positive("attention_multiplier", 1));
    config.residual_scale = static_cast<float>(fields.Positive("residual_multiplier", 1));
    config.logit_scale = static_cast<float>(1 / fields.Positive("logits_scaling", 1));
  }
  config.rope_frequencies = RopeFrequencies(fields, config.head_width);

  AddEndTokens(fields, config.end_tokens);
  if (const auto file = folder / "generation_config.json"; std::filesystem::exists(file)) {
    AddEndTokens(ReadFields(file), config.end_tokens);
  }
  return config;
}

}  // namespace spanwise
