#include "data/remote/s3_signature.h"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>

#include "data/storage/address.h"
#include "io/sha256.h"
#include "io/text.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

struct UrlParts {
  std::string_view host;
  std::string_view path;
  std::string_view query;
};

UrlParts split_url(std::string_view url) {
  const std::string_view usual_port = scheme_of(url) == "https" ? ":443" : ":80";
  url.remove_prefix(url.find("://") + 3);
  const auto slash = url.find('/');
  const auto mark = std::min(url.find('?'), url.size());
  auto host = url.substr(0, slash);
  if (host.ends_with(usual_port)) host.remove_suffix(usual_port.size());
  return {host, url.substr(slash, mark - slash), url.substr(std::min(mark + 1, url.size()))};
}

std::string timestamp(std::time_t time) {
  std::tm utc{};
  gmtime_r(&time, &utc);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%Y%m%dT%H%M%SZ", &utc)};
}

}  // namespace

std::vector<std::string> signed_headers(std::string_view url, const S3Options& account,
                                        std::time_t now) {
  const auto [host, path, query] = split_url(url);
  const auto time = timestamp(now);
  const auto body = to_hex(sha256(""));
  std::map<std::string, std::string> headers = {
      {"host", std::string(host)}, {"x-amz-content-sha256", body}, {"x-amz-date", time}};
  if (const auto token = trimmed(account.session_token); !token.empty()) {
    headers.emplace("x-amz-security-token", token);
  }

  std::vector<std::string> lines;
  const auto names = join(std::views::keys(headers), ";");
  auto request = concat("GET\n", path, '\n', query, '\n');
  for (const auto& [name, value] : headers) {
    lines.push_back(concat(name, ": ", value));
    request += concat(name, ':', value, '\n');
  }
  request += concat('\n', names, '\n', body);

  const std::array<std::string, 4> parts = {time.substr(0, 8), account.region, "s3",
                                            "aws4_request"};
  const auto scope = join(parts, "/");
  auto key = "AWS4" + account.secret_access_key;
  for (const auto& part : parts) key = hmac_sha256(key, part);
  const auto text = concat("AWS4-HMAC-SHA256\n", time, '\n', scope, '\n', to_hex(sha256(request)));
  lines.push_back(concat("Authorization: AWS4-HMAC-SHA256 Credential=", account.access_key_id, '/',
                         scope, ", SignedHeaders=", names,
                         ", Signature=", to_hex(hmac_sha256(key, text))));
  return lines;
}

}  // namespace tandem::detail
