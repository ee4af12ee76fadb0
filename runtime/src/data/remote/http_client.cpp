#include "data/remote/http_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cmath>
#include <ctime>
#include <exception>
#include <new>
#include <random>
#include <utility>

#include "data/remote/s3_account.h"
#include "data/remote/s3_signature.h"
#include "data/source_error.h"
#include "data/storage/address.h"
#include "io/environment.h"
#include "io/text.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

// A server that has never answered is more likely mistyped than down.
constexpr int kRetriesBeforeFirstAnswer = 5;
// The most that a server's Retry-After may delay one request, in timeouts. By default that is half
// of the time for which a rank waits for its data.
constexpr int kMostDelayTimeouts = 10;

std::optional<std::int64_t> leading_number(std::string_view text) {
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || value < 0 || value > std::int64_t{1} << 50) return {};
  return value;
}

void read_header_line(std::string_view line, Reply& reply) {
  if (line.starts_with("HTTP/")) {  // each redirect starts anew
    reply = {.status =
                 static_cast<int>(leading_number(line.substr(line.find(' ') + 1, 3)).value_or(0))};
    return;
  }
  const auto name = lower_case(line.substr(0, line.find(':')));
  const auto value = trimmed(line.substr(std::min(line.size(), name.size() + 1)));
  if (name == "content-length" && reply.status == 200) reply.size = leading_number(value);
  if (name == "content-range" && reply.status != 200) {  // bytes FIRST-LAST/SIZE
    reply.begin = leading_number(value.substr(value.find(' ') + 1)).value_or(0);
    reply.size = leading_number(value.substr(value.find('/') + 1));
  }
  if (name == "etag" || (name == "last-modified" && reply.version.empty())) reply.version = value;
  if (name == "x-amz-bucket-region") reply.bucket_region = url_encode(value.substr(0, 40));
  if (name == "retry-after") reply.retry_after = value;
  if (name == "date") reply.date = value;
}

// Retry-After has seconds or a date. That is by the server's clock, which need not agree with ours.
std::chrono::seconds retry_after_of(const Reply& reply) {
  if (reply.retry_after.find_first_not_of("0123456789.") == std::string::npos) {
    return std::chrono::seconds(leading_number(reply.retry_after).value_or(0));
  }
  const auto then = curl_getdate(reply.retry_after.c_str(), nullptr);
  const auto sent = curl_getdate(reply.date.c_str(), nullptr);
  const auto now = sent >= 0 ? sent : std::time(nullptr);
  return std::chrono::seconds(std::max(then, now) - now);
}

// The rest of S3's error text may quote the key's id or the token.
std::string s3_error_code(std::string_view body) {
  const auto start = body.find("<Code>");
  if (start == std::string_view::npos) return {};
  const auto code = body.substr(start + 6, body.find('<', start + 6) - start - 6);
  return code.size() <= 40 && std::ranges::all_of(code, is_letter) ? std::string(code) : "";
}

bool is_transient(CURLcode result) {
  constexpr CURLcode kPermanent[] = {CURLE_UNSUPPORTED_PROTOCOL,     CURLE_URL_MALFORMAT,
                                     CURLE_TOO_MANY_REDIRECTS,       CURLE_SSL_CACERT_BADFILE,
                                     CURLE_PEER_FAILED_VERIFICATION, CURLE_ABORTED_BY_CALLBACK};
  return std::ranges::count(kPermanent, result) == 0;
}

bool is_transient(int status, const std::string& code) {
  return (status >= 500 && status != 501) || status == 408 || status == 429 ||
         code == "RequestTimeout";
}

std::string s3_remedy(const Request& request, const Reply& reply, const S3Options& account) {
  if (!request.is_s3) return {};
  if (!reply.bucket_region.empty() && reply.bucket_region != account.region)
    return "; set AWS_REGION to " + reply.bucket_region;
  if (reply.status != 400 && reply.status != 401 && reply.status != 403) return {};
  return account.access_key_id.empty()
             ? "; no key was found in the options, the AWS_* variables or the credentials file"
             : "; check the key, its secret and its rights";
}

}  // namespace

struct HttpClient::Attempt {
  static std::size_t on_header(char* data, std::size_t /*one*/, std::size_t size, void* self) {
    auto& attempt = *static_cast<Attempt*>(self);
    return attempt.guarded([&] { read_header_line({data, size}, attempt.reply); }) ? size : 0;
  }
  static std::size_t on_body(char* data, std::size_t /*one*/, std::size_t size, void* self) {
    auto& attempt = *static_cast<Attempt*>(self);
    return attempt.guarded([&] { attempt.take({data, size}); }) ? size : 0;
  }
  static int on_progress(void* cancelled, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return static_cast<std::atomic<bool>*>(cancelled)->load() || loader_is_stopping() ? 1 : 0;
  }

  void take(std::string_view part) {
    if (reply.status >= 300) {
      error_body += part;
      enough = error_body.size() > 1 << 16;
    } else {
      enough = !receive(reply, part);
    }
  }
  // No exception may pass through libcurl.
  template <typename Action>
  bool guarded(const Action& action) {
    try {
      action();
    } catch (...) {
      error = std::current_exception();
    }
    return !error && !enough;
  }

  const Request& request;
  const Receiver& receive;
  S3Options account;
  CURLcode result = CURLE_OK;
  Reply reply;
  std::string error_body;
  bool enough = false;
  std::exception_ptr error;
};

HttpClient::HttpClient(StorageOptions options) : options_(std::move(options)) {
  static const CURLcode kStarted = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (kStarted != CURLE_OK)
    throw SourceError("libcurl cannot start: ", curl_easy_strerror(kStarted));
}

S3Options HttpClient::account() {
  const std::scoped_lock lock(mutex_);
  if (!account_) account_ = complete(options_.s3);
  return *account_;
}

bool HttpClient::renew(const S3Options& used) {
  const std::scoped_lock lock(mutex_);
  account_ = complete(options_.s3);
  return account_->secret_access_key != used.secret_access_key ||
         account_->session_token != used.session_token;
}

void HttpClient::cancel() {
  const std::scoped_lock lock(mutex_);
  cancelled_ = true;
  cancelling_.notify_all();
}

// The pause varies, so that the ranks of a job do not all come back at once.
void HttpClient::pause(int failures, std::chrono::seconds asked) {
  using std::chrono::steady_clock;
  std::random_device random;
  const double longest = std::min(10.0, std::ldexp(0.1, failures));
  const std::chrono::duration<double> backoff(
      std::uniform_real_distribution(longest / 2, longest)(random));
  const auto end =
      steady_clock::now() + asked + std::chrono::duration_cast<steady_clock::duration>(backoff);
  std::unique_lock lock(mutex_);
  // In slices, since a loader that stops wakes nobody.
  while (!cancelled_ && !loader_is_stopping() && steady_clock::now() < end) {
    cancelling_.wait_until(lock,
                           std::min(end, steady_clock::now() + std::chrono::milliseconds(100)));
  }
}

Reply HttpClient::get(Request& request, const Receiver& receive, const std::vector<int>& expected,
                      const std::function<void()>& restart) {
  auto delay_left = kMostDelayTimeouts * options_.timeout;
  for (int failures = 0;;) {
    if (cancelled_ || loader_is_stopping())
      throw SourceError("reading '", request.name, "' was cancelled");
    if (restart) restart();
    const auto begin = request.begin;
    Attempt attempt = {request, receive, request.is_s3 ? account() : S3Options()};
    perform(attempt);
    if (attempt.error) std::rethrow_exception(attempt.error);
    const auto& reply = attempt.reply;
    if (reply.status != 0) answered_ = true;
    const bool has_all = request.end > 0 && request.begin == request.end;
    const bool is_whole = attempt.result == CURLE_OK || attempt.enough || has_all;
    if (is_whole && reply.status < 300) return reply;

    const auto code = s3_error_code(attempt.error_body);
    const bool is_denied = request.is_s3 && (reply.status == 400 || reply.status == 403);
    const bool is_renewed = is_whole && is_denied && renew(attempt.account);
    if (is_whole && !is_renewed && std::ranges::count(expected, reply.status) > 0) return reply;
    const auto asked = reply.status >= 300 ? retry_after_of(reply) : std::chrono::seconds(0);
    const auto retry_note =
        asked.count() > 0 ? concat(" and asks to wait ", asked.count(), " s") : "";
    const auto reason = is_whole
                            ? concat("the server answered ", reply.status, code.empty() ? "" : " ",
                                     code, retry_note, s3_remedy(request, reply, attempt.account))
                            : curl_easy_strerror(attempt.result);
    if (request.begin > begin) continue;
    const bool goes_on =
        is_renewed || (is_whole ? is_transient(reply.status, code) : is_transient(attempt.result));
    if (!goes_on ||
        failures >= (answered_ ? options_.retries
                               : std::min(options_.retries, kRetriesBeforeFirstAnswer))) {
      throw SourceError("cannot read '", request.name, "': ", reason,
                        failures > 0 ? concat(" (", failures + 1, " attempts)") : "");
    }
    const auto granted = std::min(asked, delay_left);
    delay_left -= granted;
    const bool is_long = failures == 3 || granted >= options_.timeout;
    (is_long ? log::warning : log::debug)(concat("trying '", request.name, "' again: ", reason));
    pause(failures++, granted);
  }
}

void HttpClient::perform(Attempt& attempt) {
  Handle handle(nullptr, curl_easy_cleanup);
  {
    const std::scoped_lock lock(mutex_);
    if (!idle_.empty()) {
      handle = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  if (!handle) handle.reset(curl_easy_init());
  if (!handle) throw std::bad_alloc();
  const auto& request = attempt.request;
  const auto set = [&](CURLoption option, auto value) {
    if (const auto result = curl_easy_setopt(handle.get(), option, value); result != CURLE_OK)
      throw SourceError("cannot read '", request.name, "': libcurl: ", curl_easy_strerror(result));
  };
  set(CURLOPT_URL, request.url.c_str());
  if (request.end > 0) set(CURLOPT_RANGE, concat(request.begin, '-', request.end - 1).c_str());
  set(CURLOPT_USERAGENT, "tandem");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_BUFFERSIZE, 1L << 18);
  set(CURLOPT_CONNECTTIMEOUT, static_cast<long>(options_.timeout.count()));
  set(CURLOPT_LOW_SPEED_TIME, static_cast<long>(options_.timeout.count()));
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_HEADERFUNCTION, &Attempt::on_header);
  set(CURLOPT_HEADERDATA, &attempt);
  set(CURLOPT_WRITEFUNCTION, &Attempt::on_body);
  set(CURLOPT_WRITEDATA, &attempt);
  set(CURLOPT_XFERINFOFUNCTION, &Attempt::on_progress);
  set(CURLOPT_XFERINFODATA, &cancelled_);
  set(CURLOPT_NOPROGRESS, 0L);
  for (const char* name : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"}) {
    const auto path = environment_variable(name);
    if (!path.empty() && (request.is_s3 || name[0] != 'A')) set(CURLOPT_CAINFO, path.c_str());
  }

  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  const auto& account = attempt.account;
  if (request.is_s3) {
    set(CURLOPT_PATH_AS_IS, 1L);
  } else {
    // Not for S3, whose token would go along to the other host. Never from https to http.
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, 10L);
    const bool is_secure = scheme_of(request.url) == "https";
#if LIBCURL_VERSION_NUM >= 0x075500
    set(CURLOPT_REDIR_PROTOCOLS_STR, is_secure ? "https" : "http,https");
#else
    set(CURLOPT_REDIR_PROTOCOLS, long{CURLPROTO_HTTPS | (is_secure ? 0 : CURLPROTO_HTTP)});
#endif
  }
  if (!account.access_key_id.empty()) {
    for (const auto& line : signed_headers(request.url, account, std::time(nullptr))) {
      auto* const list = curl_slist_append(headers.get(), line.c_str());
      if (list == nullptr) throw std::bad_alloc();
      if (!headers) headers.reset(list);
    }
    set(CURLOPT_HTTPHEADER, headers.get());
  }
  attempt.result = curl_easy_perform(handle.get());
  curl_easy_reset(handle.get());  // keeps the connection
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(handle));
}

}  // namespace tandem::detail
