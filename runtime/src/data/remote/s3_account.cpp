#include "data/remote/s3_account.h"

#include <algorithm>
#include <filesystem>
#include <initializer_list>
#include <map>

#include "data/source_error.h"
#include "data/storage/address.h"
#include "io/environment.h"
#include "io/file.h"
#include "io/text.h"

namespace tandem::detail {
namespace {

using Section = std::map<std::string, std::string>;

constexpr std::int64_t kMostProfileMib = 4;

std::string first_of(std::initializer_list<std::string> choices) {
  const auto* const choice = std::ranges::find_if_not(choices, &std::string::empty);
  return choice != choices.end() ? *choice : "";
}

bool is_aws_name(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char c) {
    return is_alphanumeric(c) || c == '-' || c == '_' || c == '.';
  });
}

// Quotes or a comment would reach the server as part of the key, and its error would not say why.
bool is_plain_setting(const std::string& name, const std::string& value) {
  return is_aws_name(name) && !value.starts_with('"') && !value.starts_with('\'') &&
         value.find(" #") == std::string::npos && value.find(" ;") == std::string::npos;
}

// Adds a profile's settings that `section` lacks, and says whether the file has that profile.
bool read_profile(const std::string& path, const std::string& profile, Section& section) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  std::string text;
  try {
    text = read_text(path, kMostProfileMib);
  } catch (const Error& error) {
    throw SourceError(error.what());
  }
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  bool found = false;
  bool inside = false;
  int number = 0;
  for (const auto untrimmed : split_text(text, '\n')) {
    ++number;
    const auto line = trimmed(untrimmed);
    if (line.starts_with('[')) {
      const auto title = trimmed(line.substr(1, line.find(']') - 1));
      inside = title == profile || title == "profile " + profile;
      found = found || inside;
    } else if (const auto equals = line.find('='); inside && equals != std::string::npos) {
      const auto name = lower_case(trimmed(line.substr(0, equals)));
      const std::string value(trimmed(line.substr(equals + 1)));
      if (name.starts_with("aws_") && !is_plain_setting(name, value)) {
        throw SourceError("'", path, "', line ", number,
                          ": write name = value, without quotes, a comment or special spaces");
      }
      section.emplace(name, value);
    }
  }
  return found;
}

void check_account(const S3Options& account) {
  if (account.access_key_id.empty() != account.secret_access_key.empty())
    throw SourceError("an S3 key needs both its id and its secret, from the same place");
  for (const auto& part :
       {account.access_key_id, account.secret_access_key, account.session_token}) {
    if (std::ranges::any_of(part, [](char c) { return c < ' ' || c > '~'; }))
      throw SourceError("the S3 key or session token has a character that is not printable ASCII");
  }
  if (!is_aws_name(account.region))
    throw SourceError("the S3 region is not a name like us-east-1; set AWS_REGION");
  const auto scheme = scheme_of(account.endpoint);
  if (!account.endpoint.empty() && ((scheme != "http" && scheme != "https") ||
                                    account.endpoint.find_first_of("@?# ") != std::string::npos)) {
    throw SourceError(
        "the S3 endpoint is not a URL like https://s3.example.org; set AWS_ENDPOINT_URL");
  }
}

}  // namespace

S3Options complete(S3Options given) {
  const auto has_key = [&] { return !(given.access_key_id + given.secret_access_key).empty(); };
  if (!has_key() && given.profile.empty()) {
    given.access_key_id = environment_variable("AWS_ACCESS_KEY_ID");
    given.secret_access_key = environment_variable("AWS_SECRET_ACCESS_KEY");
    given.session_token = environment_variable("AWS_SESSION_TOKEN");
  }
  const auto profile = first_of({given.profile, environment_variable("AWS_PROFILE"), "default"});
  const auto home = environment_variable("HOME");
  Section section;
  bool found = read_profile(
      first_of({environment_variable("AWS_SHARED_CREDENTIALS_FILE"), home + "/.aws/credentials"}),
      profile, section);
  found |= read_profile(first_of({environment_variable("AWS_CONFIG_FILE"), home + "/.aws/config"}),
                        profile, section);
  if (!has_key()) {
    if (!found && profile != "default")
      throw SourceError("neither AWS's credentials file nor its config has a profile '", profile,
                        "'");
    given.access_key_id = section["aws_access_key_id"];
    given.secret_access_key = section["aws_secret_access_key"];
    given.session_token = section["aws_session_token"];
  }
  given.region =
      first_of({given.region, environment_variable("AWS_REGION"),
                environment_variable("AWS_DEFAULT_REGION"), section["region"], "us-east-1"});
  given.endpoint = first_of({given.endpoint, environment_variable("AWS_ENDPOINT_URL_S3"),
                             environment_variable("AWS_ENDPOINT_URL"), section["endpoint_url"]});
  while (given.endpoint.ends_with('/')) given.endpoint.pop_back();
  check_account(given);
  return given;
}

S3Address::S3Address(const std::string& url) {
  const auto rest = url.substr(url.find("://") + 3);
  const auto slash = rest.find('/');
  bucket = rest.substr(0, slash);
  if (slash != std::string::npos) key = rest.substr(slash + 1);
  if (!is_aws_name(bucket)) {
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
  constexpr std::string_view kUpperHex = "0123456789ABCDEF";
  std::string encoded;
  for (const char c : text) {
    if (is_aws_name({&c, 1}) || c == '~' || plain.find(c) != std::string_view::npos) {
      encoded += c;
    } else {
      const auto byte = static_cast<unsigned char>(c);
      encoded += {'%', kUpperHex[byte >> 4], kUpperHex[byte & 15]};
    }
  }
  return encoded;
}

}  // namespace tandem::detail
