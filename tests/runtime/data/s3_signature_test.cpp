#include "data/remote/s3_signature.h"

#include <gmock/gmock.h>

#include <string>

#include "io/sha256.h"
#include "io/text.h"

namespace tandem::test {
namespace {

using detail::sha256;
using detail::to_hex;

// The expected values are from Python's hashlib and hmac.

TEST(Sha256, IsRightForEveryLengthOfPadding) {
  std::string message;
  std::string digests;
  for (int length = 0; length < 256; ++length) {
    digests += sha256(message);
    message += static_cast<char>(255 - length);
  }
  EXPECT_EQ(to_hex(sha256(digests)),
            "f98ce909d1eb6ddfb5d7fefeb966ba4b4ce396ede53f8f31c6145a2229b45dbe");
}

TEST(Sha256, HmacTakesKeysAsLongAsABlockAndLonger) {
  EXPECT_EQ(to_hex(detail::hmac_sha256(std::string(64, 'k'), "text")),
            "0414bb1d8c0c4556cdb2028727b16610ae377b1a194b6db1f853d4297f2329bc");
  EXPECT_EQ(to_hex(detail::hmac_sha256(std::string(65, 'k'), "text")),
            "5b69580123e3d7e788b7e8352ac37a3247b911c5ec0837147b74109a6382d3f5");
}

TEST(S3Signature, CoversTheTokenAndTheHostWithoutItsUsualPort) {
  const S3Options account = {.region = "eu-north-1",
                             .access_key_id = "ID",
                             .secret_access_key = "secret",
                             .session_token = "a/token="};
  EXPECT_THAT(
      detail::signed_headers("https://s3.example.org:443/data/?list-type=2&prefix=a%2Fb", account,
                             1'700'000'000),
      testing::ElementsAre(
          "host: s3.example.org", "x-amz-content-sha256: " + to_hex(sha256("")),
          "x-amz-date: 20231114T221320Z", "x-amz-security-token: a/token=",
          "Authorization: AWS4-HMAC-SHA256 Credential=ID/20231114/eu-north-1/s3/aws4_request, "
          "SignedHeaders=host;x-amz-content-sha256;x-amz-date;x-amz-security-token, "
          "Signature=f3d4aa76a6cacbc07c725cf64a1bce8d5f94d09bfb24e8d7f47060ae530ef79f"));
}

}  // namespace
}  // namespace tandem::test
