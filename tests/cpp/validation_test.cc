#include <gtest/gtest.h>

#include <random>
#include <set>

#include "random_calls.h"

namespace ropekit::testing {
namespace {

constexpr int kCases = 10000;

class Validation : public ::testing::TestWithParam<Entry> {};

// Valid calls run, and change only their outputs. Others run or are refused with nothing written.
TEST_P(Validation, HoldsForRandomCalls) {
  int ran = 0;
  std::set<std::string> messages;
  for (int seed = 0; seed < kCases; ++seed) {
    std::mt19937 random(seed);
    std::array<uint8_t, 400> bytes{};
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random());
    Scene scene(bytes);
    const Outcome outcome = GetParam().call(scene);
    ASSERT_EQ(outcome.complaint, "") << "seed " << seed;
    if (outcome.status == RK_OK) {
      ++ran;
    } else {
      messages.insert(rk_last_error());
    }
  }
  EXPECT_GT(ran, kCases / 4);
  EXPECT_GT(messages.size(), 100U);
}

INSTANTIATE_TEST_SUITE_P(Api, Validation, ::testing::ValuesIn(kEntries),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace ropekit::testing
