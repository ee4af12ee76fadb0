#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <random>
#include <string>

#include "data/tokens/token_windows.h"
#include "runtime/data/shard_bytes.h"
#include "support/errors.h"
#include "support/folder.h"

namespace tandem::test {
namespace {

using detail::concat;
using namespace std::string_literals;

class OtherFormats : public testing::Test {
 protected:
  auto open(const std::string& name, const std::string& bytes,
            TokenDtype dtype = TokenDtype::kAuto) {
    return detail::TokenWindows::open(folder.write(name, bytes),
                                      {.seq_len = 1, .raw_dtype = dtype});
  }
  auto refused(const std::string& name, const std::string& bytes, const std::string& cause) {
    return refuses([&] { open(name, bytes); }, {name, cause});
  }
  /// From 0 to 1, and the same with every standard library.
  double uniform() { return (static_cast<double>(random()) + 0.5) / 0x1p32; }
  double normal() {
    const double radius = std::sqrt(-2 * std::log(uniform()));
    return radius * std::cos(6.283185 * uniform());
  }
  static std::string made(int count, int width, const std::function<std::int64_t()>& next) {
    Tokens values(count);
    for (auto& value : values) value = next();
    return packed(values, width);
  }

  Folder folder;
  std::mt19937 random{1};
};

std::int64_t fp32(double value) { return std::bit_cast<std::uint32_t>(static_cast<float>(value)); }

std::int64_t fp16(double value) {
  const auto bits = fp32(value * 0x1p-112);
  return ((bits >> 16) & 0x8000) | ((bits >> 13) & 0x7fff);
}

TEST_F(OtherFormats, AreNamedWhateverTheirSuffix) {
  const auto noise = made(600, 2, [&] { return random() % 65'536; });
  const std::pair<std::string, std::string> cases[] = {
      {safetensors(R"({"ids":{"dtype":"U16","shape":[600],"data_offsets":[0,1200]}})", noise),
       "safetensors"},
      {"\x80\x04\x95\x10\0\0\0\0\0\0\0]\x94(K\x01K\x02\x65."s, "pickle"},
      {"\x80\x02]q\x01(K\x01K\x02\x65."s, "pickle"},
      {"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46" + noise, "torch.save"},
      {"GGUF\x03\0\0\0"s + noise, "GGUF"},
      {"\x89PNG\r\n\x1a\n" + noise, "PNG"},
      {"\xff\xd8\xff\xe0" + noise, "JPEG"},
      {"RIFF1234WEBPVP8 " + noise, "WebP"},
      {"%PDF-1.4\n1 0 obj\n", "PDF"},
      {"BZh51AY&SY" + noise, "bzip2"},
      {"7z\xbc\xaf\x27\x1c" + noise, "7z"},
      {"\x5d\0\0\x80\0"s + std::string(8, '\xff') + noise, "LZMA"},
      {"\xff\xff\xff\xff\x78\0\0\0\x10\0\0\0\0\0\x0a\0"s + noise, "Arrow"},
      {"SQLite format 3\0"s + noise, "SQLite"}};
  for (const auto& [bytes, format] : cases) {
    for (const char* name : {"a", "a.bin", "a.txt"}) EXPECT_TRUE(refused(name, bytes, format));
    EXPECT_TRUE(refused("a.gz", gzipped(bytes), format));
    const auto& content = bytes;
    EXPECT_TRUE(refuses([&] { open("a.bin", content, TokenDtype::kUInt16); }, {format}));
  }
  EXPECT_TRUE(refused("a.tfrecord", noise, "records"));
  EXPECT_TRUE(refused("a.BMP", noise, "image"));
}

TEST_F(OtherFormats, RawFloatsAreNoTokensUnlessADtypeSaysSo) {
  const std::function<double()> sources[] = {
      [&] { return normal(); }, [&] { return 0.02 * normal(); }, [&] { return uniform(); },
      [&] { return std::max(0.0, normal()); }};
  for (const auto& next : sources) {
    for (const int count : {500, 20'000}) {
      for (const auto& bytes : {made(count, 8, [&] { return std::bit_cast<std::int64_t>(next()); }),
                                made(count, 4, [&] { return fp32(next()); }),
                                made(count, 2, [&] { return fp32(next()) >> 16; }),
                                made(count, 2, [&] { return fp16(next()); })}) {
        EXPECT_TRUE(refused("a.bin", bytes, "floating-point"));
        EXPECT_TRUE(refused("a.dat", bytes, "a.dat"));
        EXPECT_NO_THROW(open("a.bin", bytes, TokenDtype::kUInt16));
      }
    }
  }
  EXPECT_TRUE(
      refused("ids.bin", made(999, 4, [&] { return fp32(random() % 50'257); }), "floating"));
  EXPECT_TRUE(refused("ones.bin", made(999, 4, [] { return fp32(1); }), "floating"));
  EXPECT_TRUE(refused("no zeros", made(999, 4, [] { return fp32(0.1); }), "floating"));
}

TEST_F(OtherFormats, TextIsNoTokensAndBinaryDataIsNoText) {
  std::string text;
  for (int i = 0; i < 40; ++i) text += concat("Line ", i, " ça va, 你好\n");
  EXPECT_TRUE(refused("a.bin", text, "looks like text"));
  EXPECT_TRUE(refused("a.log", text + '\0' + text + '\n', "looks like text"));
  EXPECT_TRUE(refused("a.txt", "w\0i\0d\0e\0"s, "UTF-16"));
  EXPECT_TRUE(refused("a", "\0\0\xfe\xff\0\0\0a"s, "UTF-32"));
  EXPECT_TRUE(refused("a", made(999, 1, [&] { return 1 + (random() % 255); }), "binary data"));
  for (const auto& other : {text, "d\xe9j\xe0 vu, na\xefve\n"s, "\x1b[1mbold\x1b[0m\f\x1a"s,
                            made(400, 1, [&] { return 0xb0 + (random() % 0x48); })}) {
    EXPECT_TRUE(open("a.txt", other)->is_text());
  }
}

TEST_F(OtherFormats, Utf8MayHaveControlCharactersBetweenItsFields) {
  const auto rows = [](const std::string& row) {
    std::string text;
    for (int i = 0; i < 40; ++i) text += row;
    return text;
  };
  EXPECT_TRUE(open("a.txt", rows("ça va\00117\001a field\n"))->is_text());
  EXPECT_TRUE(refused("a.txt", rows("\xe7 va\00117\001a field\n"), "binary data"));
  EXPECT_TRUE(refused("a", made(999, 1, [&] { return 1 + (random() % 127); }), "binary data"));
}

TEST_F(OtherFormats, RealTokensAreNeverTakenForThem) {
  const auto zipf = [&](double vocabulary) {
    return std::llround(std::pow(vocabulary, uniform()));
  };
  for (const int count : {8, 40, 300, 5000}) {
    for (int round = 0; round < 4; ++round) {
      for (const int vocabulary :
           {65, 256, 1024, 8192, 16'384, 20'000, 32'000, 50'257, 65'535, 262'144}) {
        for (const int width : {2, 4}) {
          if (vocabulary >= 1 << 16 && width == 2) continue;
          EXPECT_NO_THROW(open("a.bin", made(count, width, [&] { return zipf(vocabulary); })));
          EXPECT_NO_THROW(open("a.bin", made(count, width, [&] { return random() % vocabulary; })));
        }
      }
      // The codes of an audio or image codec, after a vocabulary of text.
      for (const int first : {8192, 14'000, 16'384, 32'000, 50'257}) {
        for (const int codes : {1024, 4096, 8192}) {
          EXPECT_NO_THROW(open("a.bin", made(count, 2, [&] { return first + (random() % codes); })))
              << count << " of " << codes << " from " << first;
        }
      }
    }
  }
  // Those that start as a pickle, a safetensors file or an LZMA stream does.
  for (const Tokens& start : {Tokens{640, 93, 7}, Tokens{4, 0, 0, 0, 123, 9}, Tokens{93, 0, 5}})
    EXPECT_NO_THROW(open("a.bin", packed(start, 2) + made(99, 2, [&] { return zipf(999); })));
}

}  // namespace
}  // namespace tandem::test
