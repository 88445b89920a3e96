#include <ebbtide/bytes.h>
#include <gmock/gmock.h>

namespace ebbtide {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Bytes, ReadsSizesAsPeopleTypeThem) {
  EXPECT_EQ(parse_bytes("7GiB"), 7LL << 30);
  EXPECT_EQ(parse_bytes("7.5 GB"), 7'500'000'000);
  EXPECT_EQ(parse_bytes(" 8gb\r\n"), 8'000'000'000);
  EXPECT_EQ(parse_bytes("0.5KIB"), 512);
  EXPECT_EQ(parse_bytes("1024"), 1024);
  EXPECT_EQ(parse_bytes("2e9"), 2'000'000'000);
  EXPECT_EQ(parse_bytes("0"), 0);
}

TEST(Bytes, RefusesWhatIsAmbiguousOrMalformedAndSaysWhy) {
  const std::vector<std::pair<const char*, const char*>> cases{
      {"7G", "unit must be"},  {"1,5 GB", "comma"},      {"-1GiB", "negative"},
      {"", "expected"},        {"GiB", "expected"},      {"nan", "expected"},
      {"7.5", "needs a unit"}, {"1e30 TB", "too large"}, {"7 GiB extra", "unit must be"}};
  for (const auto& bad : cases) {
    EXPECT_THAT([&] { parse_bytes(bad.first); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(bad.second)));
  }
}

TEST(Bytes, WritesTheLargestUnitThatFits) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(1536), "1.50 KiB");
  EXPECT_EQ(format_bytes(7LL << 30), "7.00 GiB");
}

}  // namespace
}  // namespace ebbtide
