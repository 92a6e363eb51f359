#include <algorithm>
#include <array>
#include <bit>
#include <map>

#include "backend/plain.h"

namespace spanwise {
namespace {

class Product : public OnEveryPath {
 protected:
  // Rounding to about 255 levels, the largest near 3 deviations, errs by 3 / 127 / √12 = 0.7% on
  // each side, so by 1% in a product. With 8 significant bits a side errs by 0.17%, and with FP8's
  // 4 by 2.7%. The rest is room for chance.
  static double Tolerance() {
    const std::map<std::string, double> tolerances = {
        {"f32", 2e-6}, {"int8", 0.016}, {"bf16", 0.005}, {"fp8", 0.06}};
    return tolerances.at(GetParam().precision);
  }

  // The rows [first, first + rows) of `in`, multiplied by `weights`.
  static std::vector<std::vector<float>> Multiply(int threads, const Tensor& in, int first,
                                                  int rows, const Tensor& weights) {
    const auto backend = Open(threads);
    const auto operand = backend->NewOperand(rows, in.columns);
    const auto out = backend->NewBuffer(rows, weights.rows, Bits::k32);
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
  if (GetParam().on_gpu()) GTEST_SKIP() << "A GPU does not promise it.";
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
  // Spread out, it makes all inputs one size. In AVX2's runs that is 59 units, and elsewhere 127.
  EXPECT_LT(RelativeError(result, expected), GetParam().Name() == "avx2_int8" ? 0.6 : 0.3);
}

// The largest sums are of a row and weights that point the same way or opposite ways. These rows
// are what the 8-bit kernels' transform turns into ones of a few, many or all equal sizes.
TEST_P(Product, RowsThatAreTheWeightsDoNotOverflow) {
  for (const int inputs : {64, 128}) {
    Tensor rows = {256, inputs};
    for (int row = 0; row < rows.rows; ++row) {
      const int mask = Between(0, inputs - 1);
      const int kept = Between(0, inputs - 1) & mask;
      const int flips = row % 2 == 0 ? 0 : Between(0, inputs - 1);
      const Tensor sizes = Normal(1, inputs, row % 4 < 2 ? 1 : -1, 0.001F + float(row % 3) / 4);
      for (int i = 0; i < inputs; ++i) {
        float sum = 0;
        for (int j = 0; j < inputs; ++j) {
          const int sign = std::popcount(unsigned((i ^ flips) & j)) % 2 == 0 ? 1 : -1;
          if ((j & mask) == kept) sum += float(sign) * sizes.values[j];
        }
        rows.values.push_back(sum / float(inputs));
      }
    }
    const auto result = Multiply(1, rows, 0, rows.rows, rows);
    std::vector<Row> expected(rows.rows);
    for (int row = 0; row < rows.rows; ++row) expected[row] = PlainProduct(rows.At(row), rows);
    for (int a = 0; a < rows.rows; ++a) {
      for (int b = 0; b < rows.rows; ++b) {
        ASSERT_NEAR(result[a][b], expected[a][b],
                    3 * Tolerance() * std::sqrt(expected[a][a] * expected[b][b]))
            << a << " by " << b << " of " << inputs;
      }
    }
  }
}

TEST_P(Product, TakesSmallAndLargeInputsAndPassesOnWhatIsNotFinite) {
  if (GetParam().on_gpu()) GTEST_SKIP() << "A GPU's numbers have other ranges.";
  const Tensor weights = Normal(100, 192);
  for (const float size : {1e-12F, 1e12F}) {
    const Tensor in = Normal(1, 192, 0, size);
    EXPECT_LT(RelativeError(Multiply(1, in, 0, 1, weights)[0], PlainProduct(in.At(0), weights)),
              Tolerance());
  }
  const auto vanishing = Multiply(1, Normal(1, 192, 0, 1e-25F), 0, 1, weights);
  for (const float output : vanishing[0]) EXPECT_LT(std::abs(output), 1e-22F);

  for (const float fault : {INFINITY, NAN}) {
    for (const int place : {3, 190}) {
      Tensor faulty = Normal(1, 192);
      faulty.values[place] = fault;
      EXPECT_FALSE(std::isfinite(Multiply(1, faulty, 0, 1, weights)[0][0]));
      EXPECT_FALSE(std::isfinite(Multiply(1, weights, 0, 1, faulty)[0][0]));
    }
  }
}

TEST_P(Product, NormalizesStacksBiasesScalesAndAdds) {
  const Tensor in = Normal(15, 200, 0, 7);
  const Tensor gains = Normal(1, 200, 1, 0.2F);
  const Tensor before = Normal(15, 150);
  const Tensor next_gains = Normal(1, 150, 1, 0.2F);
  const Tensor then = Normal(90, 150);
  const Tensor then_bias = Normal(1, 90, 0, 10);
  const std::array parts = {Normal(100, 200), Normal(50, 200)};
  const std::array biases = {Normal(1, 100, 0, 10), Normal(1, 50, 0, 10)};

  const auto backend = Open(2);
  const auto matrix = backend->LoadMatrix(std::array{parts[0].View(), parts[1].View()},
                                          std::array{biases[0].View(), biases[1].View()});
  const auto operand = backend->NewOperand(15, 200);
  const auto out = Upload(*backend, before, 0, 15);
  backend->Prepare(*Upload(*backend, in, 0, 15), backend->LoadNorm(gains.View(), kEpsilon).get(),
                   *operand);
  const auto next = backend->NewOperand(15, 150);
  backend->MultiplyAdd(*operand, *matrix, 0.25F, *out,
                       {backend->LoadNorm(next_gains.View(), kEpsilon).get(), next.get()});
  const auto last = backend->NewBuffer(15, 90, Bits::k16);
  backend->Multiply(
      *next, *backend->LoadMatrix(std::array{then.View()}, std::array{then_bias.View()}), *last);

  for (int row = 0; row < 15; ++row) {
    Row expected = before.At(row);
    for (size_t part = 0, at = 0; part < parts.size(); ++part) {
      const Row product = PlainProduct(PlainNorm(in.At(row), gains), parts[part]);
      for (size_t i = 0; i < product.size(); ++i) {
        expected[at++] += 0.25 * (product[i] + biases[part].values[i]);
      }
    }
    ASSERT_LT(RelativeError(backend->ReadRow(*out, row), expected), Tolerance());
    expected = PlainProduct(PlainNorm(expected, next_gains), then);
    std::ranges::transform(expected, then_bias.values, expected.begin(), std::plus());
    ASSERT_LT(RelativeError(backend->ReadRow(*last, row), expected), 1.5 * Tolerance());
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
    const auto out = backend->NewBuffer(in.rows, 80, Bits::k32);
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

// A GPU has other kernels for many rows in FP8. These shapes end inside their tiles, and the second
// has more than one band of them. Blocks and rows differ in size, so that a misplaced scale shows.
TEST_P(Product, AnMlpOfManyRowsAgreesWithThePlainOne) {
  const auto uneven = [&](int rows, int columns, float deviation) {
    Tensor tensor = Normal(rows, columns, 0, deviation);
    for (int i = 0; i < rows * columns; ++i)
      tensor.values[i] *= float(1 + (i / columns / 128 + i % columns / 128 * 2) % 3);
    return tensor;
  };
  for (const auto [rows, width, hidden] : {std::array{300, 330, 600}, {2200, 100, 200}}) {
    Tensor in = uneven(rows, width, 1);
    for (int i = 0; i < rows * width; ++i) in.values[i] *= float(1 + i / width % 5);
    const std::array gains = {Normal(1, width, 1, 0.2F), Normal(1, width, 1, 0.5F)};
    const Tensor gate = uneven(hidden, width, 0.03F);
    const Tensor up = uneven(hidden, width, 0.1F);
    const Tensor down = uneven(width, hidden, 0.3F);

    const auto backend = Open(2);
    const auto sums = Upload(*backend, in, 0, rows, Bits::kOfSums);
    const auto normed = backend->NewOperand(rows, width);
    const auto gated = backend->NewOperand(rows, hidden);
    const auto out = backend->NewBuffer(rows, hidden, Bits::k16);
    backend->Prepare(*sums, backend->LoadNorm(gains[0].View(), kEpsilon).get(), *normed);
    backend->MultiplyGated(*normed, *backend->LoadGated(gate.View(), up.View()), *gated);
    backend->MultiplyAdd(*gated, *backend->LoadMatrix(std::array{down.View()}, {}), 0.5F, *sums,
                         {backend->LoadNorm(gains[1].View(), kEpsilon).get(), normed.get()});
    backend->Multiply(*normed, *backend->LoadMatrix(std::array{up.View()}, {}), *out);

    for (int row = rows - 1; row >= 0; row -= Between(1, rows / 40)) {
      const Row gates = PlainProduct(PlainNorm(in.At(row), gains[0]), gate);
      Row mixed = PlainProduct(PlainNorm(in.At(row), gains[0]), up);
      for (int i = 0; i < hidden; ++i) mixed[i] *= 0.5 * gates[i] / (1 + std::exp(-gates[i]));
      Row expected = PlainProduct(mixed, down);
      std::ranges::transform(expected, in.At(row), expected.begin(), std::plus());
      const std::vector<float> found = backend->ReadRow(*sums, row);
      ASSERT_LT(RelativeError(found, expected), 2 * Tolerance()) << row << " of " << rows;
      expected = PlainProduct(PlainNorm({found.begin(), found.end()}, gains[1]), up);
      ASSERT_LT(RelativeError(backend->ReadRow(*out, row), expected), Tolerance())
          << row << " of " << rows;
    }
  }
}

// Blocks of very different sizes, so that a scale in the wrong place shows.
TEST_P(Product, TakesMatricesInFp8) {
  for (const auto& [outputs, inputs] : {std::pair(256, 640), {150, 300}}) {
    std::array<Tensor, 2> plain;
    std::array<Tensor, 2> scales;
    std::array<std::vector<std::byte>, 2> codes;
    std::array<TensorView, 2> views;
    for (const int part : {0, 1}) {
      scales[part] = Normal(DivideUp(outputs, 128), DivideUp(inputs, 128));
      for (float& scale : scales[part].values) scale = std::exp(scale);
      plain[part] = {outputs, inputs};
      for (int i = 0; i < outputs * inputs; ++i) {
        const int sign = Between(0, 1);
        const int exponent = Between(0, 9);
        const int fraction = Between(0, 7);
        codes[part].push_back(std::byte(sign << 7 | exponent << 3 | fraction));
        const double size =
            std::ldexp(fraction + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10);
        plain[part].values.push_back(
            float((sign ? -size : size) * scales[part].At(i / inputs / 128)[i % inputs / 128]));
      }
      views[part] = {DType::kFp8,        outputs,     inputs,
                     codes[part].data(), DType::kF32, scales[part].View().data};
    }
    Tensor in = Normal(21, inputs);
    for (int i = 0; i < 21 * inputs; ++i)
      in.values[i] *= float(1 + (i / inputs + i % inputs / 128) % 4);

    const auto backend = Open(1);
    const auto operand = backend->NewOperand(21, inputs);
    const auto out = backend->NewBuffer(21, 2 * outputs, Bits::k16);
    backend->Prepare(*Upload(*backend, in, 0, 21), nullptr, *operand);
    backend->Multiply(*operand, *backend->LoadMatrix(views, {}), *out);
    for (const int row : {0, 7, 20}) {
      Row expected = PlainProduct(in.At(row), plain[0]);
      std::ranges::copy(PlainProduct(in.At(row), plain[1]), std::back_inserter(expected));
      ASSERT_LT(RelativeError(backend->ReadRow(*out, row), expected), Tolerance());
    }
  }
}

TEST_P(Product, KeepsSomeRowsInPlace) {
  const Tensor in = Normal(9, 1100);
  const auto backend = Open(1);
  const auto buffer = Upload(*backend, in, 0, 9);
  const std::array kept = {1, 2, 3, 8};
  backend->KeepRows(kept, *buffer);
  for (int i = 0; i < 4; ++i)
    EXPECT_EQ(RelativeError(backend->ReadRow(*buffer, i), in.At(kept[i])), 0);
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
    const auto out = backend->NewBuffer(1, view.columns, Bits::k32);
    backend->Embed(*backend->LoadTable(view), std::array{0}, 1, *out);
    EXPECT_TRUE(backend->ReadRow(*out, 0) == expected);
    EXPECT_TRUE(Widened(view) == expected);
  }
}

INSTANTIATE_TEST_SUITE_P(, Product, OnEveryPath::Paths(), OnEveryPath::Name);

TEST(Backend, KernelsThatCannotRunAreRefusedByName) {
  EXPECT_TRUE(FailsWith([] { NewBackend({.kernels = "mmx"}); }, "portable, not \"mmx\""));
}

}  // namespace
}  // namespace spanwise
