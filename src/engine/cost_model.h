#pragma once

#include "backend/backend.h"
#include "model/config.h"

namespace spanwise {

// What a query cannot avoid.
struct Work {
  double tokens = 0;
  // Of a token and one that it attends to.
  double pairs = 0;
  // Tokens after which the whole vocabulary is read.
  double samples = 0;
  // Forward passes that must follow one another. Each reads the weights.
  double passes = 1;
};

// The speed of light of one model on one machine.
class CostModel {
 public:
  struct Machine {
    Peaks peaks;
    double weight_bytes = 1;
    double page_bytes = 0;
  };

  CostModel(const ModelConfig& config, const Machine& machine);

  const Machine& machine() const { return machine_; }

  // The sum, over the layers' products, attention and the output, of the time that arithmetic or
  // memory needs, whichever is more.
  double Seconds(const Work& work) const;

  // How many tokens a token must attend to for that to take as many operations as its products.
  double Parity() const { return 2 * layer_weights_ / pair_operations_; }

 private:
  Machine machine_;
  double layer_weights_;
  double output_weights_;
  double pair_operations_;
};

// On this machine, as measured now.
CostModel MeasureCost(const ModelConfig& config, Backend& backend);

// From the data sheet of the H100 SXM, with weights in FP8 and attention in 16 bits.
CostModel H100Cost(const ModelConfig& config);

}  // namespace spanwise
