#include <pugixml.hpp>

#include <algorithm>
#include <set>
#include <utility>

#include "data/remote/http_client.h"
#include "data/remote/s3_account.h"
#include "data/source_error.h"
#include "data/storage/address.h"
#include "data/storage/remote.h"
#include "io/checksum.h"

namespace tandem::detail {
namespace {

constexpr std::int64_t kHeadBytes = 1024;
constexpr std::size_t kLargestPage = 1 << 24;

/// An object as it was when it was opened. If it changes later, reading it is an error.
class RemoteBlob final : public Blob {
 public:
  RemoteBlob(std::shared_ptr<HttpClient> client, const Request& request, const Reply& first,
             std::int64_t size, std::string head)
      : Blob(request.name, size,
             hash_bytes(concat(request.url, '\n', size, '\n', first.version, '\n', head))),
        client_(std::move(client)),
        request_(request),
        version_(first.version),
        head_(std::move(head)),
        has_ranges_(first.status == 206 || size <= kHeadBytes) {}

  std::string version() const override { return version_; }
  bool is_remote() const override { return true; }
  bool has_ranges() const override { return has_ranges_; }

  void read(std::int64_t offset, void* to, std::int64_t bytes) const override {
    auto* next = static_cast<char*>(to);
    stream(offset, bytes, [&](std::string_view part) { next += part.copy(next, part.size()); });
  }

  void stream(std::int64_t offset, std::int64_t bytes, const Sink& sink) const override {
    if (bytes > size() - offset)
      throw Error("cannot read '", name(), "': it is cut off at byte ", size());
    if (bytes == 0) return;
    if (offset + bytes <= std::ssize(head_)) {
      sink(std::string_view(head_).substr(offset, bytes));
      return;
    }
    auto request = request_;
    request.begin = offset;
    request.end = offset + bytes;
    std::int64_t received = 0;
    const auto receive = [&](const Reply& reply, std::string_view part) {
      if (reply.size != size() || reply.version != version_) refuse("it has changed on the server");
      // A server may ignore the range, and start earlier or end later.
      const auto at = reply.begin + std::exchange(received, received + std::ssize(part));
      if (at > request.begin) refuse("the server sent another range than was asked for");
      const bool has_excess = at + std::ssize(part) > request.end;
      part.remove_prefix(std::min(std::ssize(part), request.begin - at));
      part = part.substr(0, request.end - request.begin);
      sink(part);
      request.begin += std::ssize(part);
      return !has_excess;
    };
    // It may also send less than was asked for.
    while (request.begin < request.end) {
      const auto before = request.begin;
      const auto reply = client_->get(request, receive, {416}, [&] { received = 0; });
      if (reply.status == 416) refuse("it has changed on the server");
      if (request.begin == before) refuse(concat("the server sent nothing from byte ", before));
    }
  }

 private:
  [[noreturn]] void refuse(const std::string& reason) const {
    throw SourceError("cannot read '", name(), "': ", reason);
  }

  std::shared_ptr<HttpClient> client_;
  Request request_;
  std::string version_;
  std::string head_;
  bool has_ranges_;
};

class CurlRemote final : public Remote {
 public:
  explicit CurlRemote(const StorageOptions& options)
      : client_(std::make_shared<HttpClient>(options)) {}

  // With GET and not HEAD, for which a presigned URL is not valid.
  std::shared_ptr<const Blob> open(const std::string& url, bool optional) override {
    Request request = {
        .name = without_secrets(url), .is_s3 = scheme_of(url) == "s3", .end = kHeadBytes};
    if (request.is_s3) {
      const S3Address address(url);
      if (address.key.empty()) return nullptr;
      request.url =
          concat(address.bucket_url(client_->account()), '/', url_encode(address.key, "/"));
    } else {
      request.url = url_encode(url, "!#$%&'()*+,/:;=?@[]");
    }
    std::string head;
    const auto receive = [&](const Reply& /*reply*/, std::string_view part) {
      head += part;
      return std::ssize(head) <= kHeadBytes;
    };
    const auto expected = optional ? std::vector{404, 416, 401, 403} : std::vector{404, 416};
    const auto reply = client_->get(request, receive, expected, [&] { head.clear(); });
    if (reply.status >= 300 && reply.status != 416) return nullptr;
    const auto size = reply.status == 416 ? 0 : reply.size;  // no range fits an empty object
    if (!size || reply.begin != 0)
      throw SourceError("cannot read '", request.name, "': the server does not give its size");
    head.resize(std::min({std::ssize(head), kHeadBytes, *size}));
    return std::make_shared<RemoteBlob>(client_, request, reply, *size, std::move(head));
  }

  std::vector<std::string> list(const std::string& prefix) override {
    const S3Address address(prefix);
    const auto bucket = concat(prefix.substr(0, prefix.find("://") + 3), address.bucket, '/');
    std::vector<std::string> urls;
    std::set<std::string> tokens;
    for (std::string token;;) {
      const auto text = read_page(prefix, address, token);
      pugi::xml_document document;
      const bool parsed = document.load_buffer(text.data(), text.size());
      const auto page = document.child("ListBucketResult");
      for (const auto& object : page.children("Contents")) {
        const std::string_view key = object.child_value("Key");
        if (key.starts_with(address.key) && !key.ends_with('/'))
          urls.push_back(concat(bucket, key));
      }
      const bool goes_on = page.child("IsTruncated").text().as_bool();
      token = page.child_value("NextContinuationToken");
      if (!parsed || !page || (goes_on && (token.empty() || !tokens.insert(token).second)))
        throw SourceError("cannot list '", without_secrets(prefix),
                          "': the answer is not an S3 listing");
      if (std::max(urls.size(), tokens.size()) > kMostShards) {
        throw SourceError("'", without_secrets(prefix), "' has more than the limit of ",
                          kMostShards, " objects; use a longer prefix");
      }
      if (!goes_on) return urls;
    }
  }

  void cancel() override { client_->cancel(); }

 private:
  // The query is sorted and encoded, as its signature requires.
  std::string read_page(const std::string& prefix, const S3Address& address,
                        const std::string& token) {
    Request request = {
        .name = without_secrets(prefix),
        .url = concat(address.bucket_url(client_->account()), "/?",
                      token.empty() ? "" : concat("continuation-token=", url_encode(token), '&'),
                      "list-type=2&prefix=", url_encode(address.key)),
        .is_s3 = true};
    std::string text;
    const auto receive = [&](const Reply& /*reply*/, std::string_view part) {
      if (text.size() + part.size() > kLargestPage)
        throw SourceError("a page of '", request.name, "' is over the limit of ", kLargestPage,
                          " bytes");
      text += part;
      return true;
    };
    client_->get(request, receive, {}, [&] { text.clear(); });
    return text;
  }

  std::shared_ptr<HttpClient> client_;
};

}  // namespace

std::shared_ptr<Remote> make_remote(const StorageOptions& options) {
  return std::make_shared<CurlRemote>(options);
}

}  // namespace tandem::detail
