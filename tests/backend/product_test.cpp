#include <array>

#include "backend/plain.h"

namespace spanwise {
namespace {

class Product : public OnEveryPath {
 protected:
  // Rounding to 255 levels, the largest near 3 deviations, errs by 3 / 127 / √12 = 0.7% on each
  // side, so by 1% in a product. The rest is room for chance.
  static double Tolerance() { return exact() ? 2e-6 : 0.016; }

  // The rows [first, first + rows) of `in`, multiplied by `weights`.
  static std::vector<std::vector<float>> Multiply(int threads, const Tensor& in, int first,
                                                  int rows, const Tensor& weights) {
    const auto backend = Open(threads);
    const auto operand = backend->NewOperand(rows, in.columns);
    const auto out = backend->NewBuffer(rows, weights.rows);
    backend->Prepare(*Upload(*backend, in, first, rows), nullptr, *operand);
    backend->Multiply(*operand, *backend->LoadMatrix(std::array{weights.View()}, {}), *out);
    std::vector<std::vector<float>> result(rows);
    for (int row = 0; row < rows; ++row) result[row] = backend->ReadRow(*out, row);
    return result;
  }
};

TEST_P(Product, AgreesWithThePlainOneInAnyShape) {
  for (int trial = 0; trial < 20; ++trial) {
    const Tensor in = Normal(Between(1, 40), Between(20, 420));
    const Tensor weights = Normal(Between(60, 200), in.columns);
    const auto result = Multiply(2, in, 0, in.rows, weights);
    for (int row = 0; row < in.rows; ++row) {
      ASSERT_LT(RelativeError(result[row], PlainProduct(in.At(row), weights)), Tolerance())
          << in.rows << " × " << in.columns << " × " << weights.rows;
    }
  }
}

TEST_P(Product, ARowIsTheSameToTheBitInAnyBatchAndWithAnyThreads) {
  const Tensor in = Normal(600, 320);
  const Tensor weights = Normal(130, in.columns);
  const auto whole = Multiply(1, in, 0, in.rows, weights);
  for (const int rows : {1, 2, 5, 6, 7, 13, 25, 100, 590}) {
    const int first = Between(0, in.rows - rows);
    const auto part = Multiply(Between(1, 3), in, first, rows, weights);
    ASSERT_TRUE(std::equal(part.begin(), part.end(), whole.begin() + first)) << rows;
  }
}

// Rounded as they stand, the neighbours of this outlier would all become 0.
TEST_P(Product, AnOutlierDoesNotEraseItsNeighbours) {
  Tensor in = Normal(1, 128);
  in.values[5] = 1000;
  Tensor identity = Normal(128, 128);
  for (int i = 0; i < 128 * 128; ++i) identity.values[i] = i % 129 == 0 ? 1 : 0;
  std::vector<float> result = Multiply(1, in, 0, 1, identity)[0];
  Row expected = in.At(0);
  expected[5] = result[5] = 0;
  EXPECT_LT(RelativeError(result, expected), 0.3);
}

TEST_P(Product, NormalizesStacksBiasesScalesAndAdds) {
  const Tensor in = Normal(15, 200, 0, 7);
  const Tensor gains = Normal(1, 200, 1, 0.2F);
  const Tensor before = Normal(15, 150);
  const std::array parts = {Normal(100, 200), Normal(50, 200)};
  const std::array biases = {Normal(1, 100, 0, 10), Normal(1, 50, 0, 10)};

  const auto backend = Open(2);
  const auto matrix = backend->LoadMatrix(std::array{parts[0].View(), parts[1].View()},
                                          std::array{biases[0].View(), biases[1].View()});
  const auto operand = backend->NewOperand(15, 200);
  const auto out = Upload(*backend, before, 0, 15);
  backend->Prepare(*Upload(*backend, in, 0, 15), backend->LoadNorm(gains.View(), kEpsilon).get(),
                   *operand);
  backend->MultiplyAdd(*operand, *matrix, 0.25F, *out);

  for (int row = 0; row < 15; ++row) {
    Row expected = before.At(row);
    for (size_t part = 0, at = 0; part < parts.size(); ++part) {
      const Row product = PlainProduct(PlainNorm(in.At(row), gains), parts[part]);
      for (size_t i = 0; i < product.size(); ++i) {
        expected[at++] += 0.25 * (product[i] + biases[part].values[i]);
      }
    }
    ASSERT_LT(RelativeError(backend->ReadRow(*out, row), expected), Tolerance());
  }
}

TEST_P(Product, TheGatedOneAgreesWithThePlainOne) {
  for (const int hidden : {40, 128, 150, 300}) {
    const Tensor in = Normal(Between(1, 30), 96, 0, 0.3F);
    const Tensor gate = Normal(hidden, 96);
    const Tensor up = Normal(hidden, 96);
    const Tensor down = Normal(80, hidden);

    const auto backend = Open(2);
    const auto operand = backend->NewOperand(in.rows, 96);
    const auto gated = backend->NewOperand(in.rows, hidden);
    const auto out = backend->NewBuffer(in.rows, 80);
    backend->Prepare(*Upload(*backend, in, 0, in.rows), nullptr, *operand);
    backend->MultiplyGated(*operand, *backend->LoadGated(gate.View(), up.View()), *gated);
    backend->Multiply(*gated, *backend->LoadMatrix(std::array{down.View()}, {}), *out);

    for (int row = 0; row < in.rows; ++row) {
      const Row gates = PlainProduct(in.At(row), gate);
      Row mixed = PlainProduct(in.At(row), up);
      for (int i = 0; i < hidden; ++i) mixed[i] *= gates[i] / (1 + std::exp(-gates[i]));
      ASSERT_LT(RelativeError(backend->ReadRow(*out, row), PlainProduct(mixed, down)),
                2 * Tolerance());
    }
  }
}

TEST_P(Product, AFewRowsOfATableAreReadExactly) {
  const Tensor in = Normal(3, 70);
  const Tensor gains = Normal(1, 70, 1, 0.2F);
  const Tensor table = Normal(9, 70);
  const auto backend = Open(1);
  const std::vector<float> products = backend->ReadProducts(
      *Upload(*backend, in, 0, 3), 2, *backend->LoadNorm(gains.View(), kEpsilon),
      *backend->LoadTable(table.View()), std::array{8, 0});
  const Row all = PlainProduct(PlainNorm(in.At(2), gains), table);
  EXPECT_LT(RelativeError(products, {all[8], all[0]}), 1e-6);
}

TEST_P(Product, EveryFiniteHalfAndBrainFloatWidensExactly) {
  for (const auto& [type, fraction_bits] : {std::pair(DType::kF16, 10), {DType::kBf16, 7}}) {
    const int most_exponent = (1 << (15 - fraction_bits)) - 1;
    std::vector<uint16_t> bits;
    std::vector<float> expected;
    // From 1, so that the row's length is no multiple of a vector's.
    for (int pattern = 1; pattern < 1 << 16; ++pattern) {
      const int exponent = pattern >> fraction_bits & most_exponent;
      if (exponent == most_exponent) continue;
      const int units = pattern % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
      const double size =
          std::ldexp(units, std::max(exponent, 1) - most_exponent / 2 - fraction_bits);
      bits.push_back(pattern);
      expected.push_back(static_cast<float>(pattern >> 15 ? -size : size));
    }
    const TensorView view = {type, 1, int(bits.size()), std::as_bytes(std::span(bits)).data()};
    const auto backend = Open(1);
    const auto out = backend->NewBuffer(1, view.columns);
    backend->Embed(*backend->LoadTable(view), std::array{0}, 1, *out);
    EXPECT_TRUE(backend->ReadRow(*out, 0) == expected);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Product, OnEveryPath::Paths(), OnEveryPath::Name);

TEST(Backend, KernelsThatCannotRunAreRefusedByName) {
  EXPECT_TRUE(FailsWith([] { NewBackend({.kernels = "mmx"}); }, "portable, not \"mmx\""));
}

}  // namespace
}  // namespace spanwise
