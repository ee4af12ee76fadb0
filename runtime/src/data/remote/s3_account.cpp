#include "data/remote/s3_account.h"

#include <algorithm>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <sstream>

#include "data/source_error.h"
#include "data/storage/address.h"
#include "data/storage/local.h"
#include "io/file.h"
#include "io/text.h"

namespace tandem::detail {
namespace {

using Section = std::map<std::string, std::string>;

constexpr std::int64_t kLargestFile = 1 << 22;

std::string first_of(std::initializer_list<std::string> choices) {
  const auto* const choice = std::ranges::find_if_not(choices, &std::string::empty);
  return choice != choices.end() ? *choice : "";
}

bool is_alphanumeric(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
}

bool is_name(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char c) {
    return is_alphanumeric(c) || c == '-' || c == '_' || c == '.';
  });
}

// Anything else would reach the server as a wrong key or as none, and its refusal would not say
// why.
bool is_bare(const std::string& name, const std::string& value) {
  return is_name(name) && !value.starts_with('"') && !value.starts_with('\'') &&
         value.find(" #") == std::string::npos && value.find(" ;") == std::string::npos;
}

// Adds a profile's settings that `section` lacks, and says whether the file has that profile.
bool read_profile(const std::string& path, const std::string& profile, Section& section) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  const InputFile file(path);
  if (file.size() > kLargestFile)
    throw SourceError("'", path, "' is larger than the limit of ", kLargestFile, " bytes");
  auto text = file.head(kLargestFile);
  if (text.find('\0') != std::string::npos)
    throw SourceError("'", path, "' is not UTF-8 text; save it as that");
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  std::istringstream lines(text);
  bool found = false;
  bool inside = false;
  int number = 0;
  for (std::string untrimmed; std::getline(lines, untrimmed);) {
    ++number;
    const auto line = trimmed(untrimmed);
    if (line.starts_with('[')) {
      const auto title = trimmed(line.substr(1, line.find(']') - 1));
      inside = title == profile || title == "profile " + profile;
      found = found || inside;
    } else if (const auto equals = line.find('='); inside && equals != std::string::npos) {
      std::string name(trimmed(line.substr(0, equals)));
      for (char& c : name) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
      const std::string value(trimmed(line.substr(equals + 1)));
      if (name.starts_with("aws_") && !is_bare(name, value)) {
        throw SourceError("'", path, "', line ", number,
                          ": write name = value, without quotes, a comment or special spaces");
      }
      section.emplace(name, value);
    }
  }
  return found;
}

void check(const S3Options& account) {
  if (account.access_key_id.empty() != account.secret_access_key.empty())
    throw SourceError("an S3 key needs both its id and its secret, from the same place");
  for (const auto& part :
       {account.access_key_id, account.secret_access_key, account.session_token}) {
    if (std::ranges::any_of(part, [](char c) { return c < ' ' || c > '~'; }))
      throw SourceError("the S3 key or session token has a character that is not printable ASCII");
  }
  if (!is_name(account.region))
    throw SourceError("the S3 region is no name like us-east-1; set AWS_REGION");
  const auto scheme = scheme_of(account.endpoint);
  if (!account.endpoint.empty() && ((scheme != "http" && scheme != "https") ||
                                    account.endpoint.find_first_of("@?# ") != std::string::npos)) {
    throw SourceError(
        "the S3 endpoint is no URL like https://s3.example.org; set AWS_ENDPOINT_URL");
  }
}

}  // namespace

S3Options complete(S3Options given) {
  const auto has_key = [&] { return !(given.access_key_id + given.secret_access_key).empty(); };
  if (!has_key() && given.profile.empty()) {
    given.access_key_id = variable("AWS_ACCESS_KEY_ID");
    given.secret_access_key = variable("AWS_SECRET_ACCESS_KEY");
    given.session_token = variable("AWS_SESSION_TOKEN");
  }
  const auto profile = first_of({given.profile, variable("AWS_PROFILE"), "default"});
  const auto home = variable("HOME");
  Section section;
  bool found =
      read_profile(first_of({variable("AWS_SHARED_CREDENTIALS_FILE"), home + "/.aws/credentials"}),
                   profile, section);
  found |= read_profile(first_of({variable("AWS_CONFIG_FILE"), home + "/.aws/config"}), profile,
                        section);
  if (!has_key()) {
    if (!found && profile != "default")
      throw SourceError("neither AWS's credentials file nor its config has a profile '", profile,
                        "'");
    given.access_key_id = section["aws_access_key_id"];
    given.secret_access_key = section["aws_secret_access_key"];
    given.session_token = section["aws_session_token"];
  }
  given.region = first_of({given.region, variable("AWS_REGION"), variable("AWS_DEFAULT_REGION"),
                           section["region"], "us-east-1"});
  given.endpoint = first_of({given.endpoint, variable("AWS_ENDPOINT_URL_S3"),
                             variable("AWS_ENDPOINT_URL"), section["endpoint_url"]});
  while (given.endpoint.ends_with('/')) given.endpoint.pop_back();
  check(given);
  return given;
}

S3Address::S3Address(const std::string& url) {
  const auto rest = url.substr(url.find("://") + 3);
  const auto slash = rest.find('/');
  bucket = rest.substr(0, slash);
  if (slash != std::string::npos) key = rest.substr(slash + 1);
  if (!is_name(bucket)) {
    throw SourceError("'", without_secrets(url), "' does not start with a bucket's name alone; ",
                      "keys go in the options, the AWS_* variables or the credentials file");
  }
}

std::string S3Address::bucket_url(const S3Options& account) const {
  if (!account.endpoint.empty()) return concat(account.endpoint, '/', bucket);
  const auto host = concat("s3.", account.region, ".amazonaws.com",
                           account.region.starts_with("cn-") ? ".cn" : "");
  // Amazon's certificate covers one more label, and a host name has no capitals or underscores.
  const bool is_label =
      bucket.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos;
  return is_label ? concat("https://", bucket, '.', host) : concat("https://", host, '/', bucket);
}

std::string url_encode(std::string_view text, std::string_view plain) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string encoded;
  for (const char c : text) {
    if (is_name({&c, 1}) || c == '~' || plain.find(c) != std::string_view::npos) {
      encoded += c;
    } else {
      const auto byte = static_cast<unsigned char>(c);
      encoded += {'%', kDigits[byte >> 4], kDigits[byte & 15]};
    }
  }
  return encoded;
}

}  // namespace tandem::detail
