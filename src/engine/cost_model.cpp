#include "engine/cost_model.h"

#include <algorithm>

namespace spanwise {

CostModel::CostModel(const ModelConfig& config, const Machine& machine)
    : machine_(machine),
      layer_weights_(static_cast<double>(config.LayerWeights())),
      output_weights_(static_cast<double>(config.vocabulary) * config.width),
      pair_operations_(4.0 * config.heads * config.head_width * config.layers) {}

double CostModel::Seconds(const Work& work) const {
  const Peaks& peaks = machine_.peaks;
  const auto product = [&](double weights, double rows) {
    return std::max(
        2 * weights * rows / peaks.products,
        weights * machine_.weight_bytes * std::min(rows, work.passes) / peaks.bandwidth);
  };
  const double attention = std::max(work.pairs * pair_operations_ / peaks.attention,
                                    work.tokens * machine_.page_bytes / peaks.bandwidth);
  return product(layer_weights_, work.tokens) + attention + product(output_weights_, work.samples);
}

}  // namespace spanwise
