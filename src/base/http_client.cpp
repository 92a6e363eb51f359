#include "base/http_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <list>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/shared_library.h"
#include "base/stopwatch.h"

namespace spanwise {
namespace {

constexpr long kConnectSeconds = 10;

struct Curl : SharedLibrary {
  Curl() : SharedLibrary("libcurl.so.4", "An endpoint needs libcurl", "Install it.") {}

  SPANWISE_FUNCTION(curl_easy_init);
  SPANWISE_FUNCTION(curl_easy_setopt);
  SPANWISE_FUNCTION(curl_easy_getinfo);
  SPANWISE_FUNCTION(curl_easy_strerror);
  SPANWISE_FUNCTION(curl_easy_cleanup);
  SPANWISE_FUNCTION(curl_slist_append);
  SPANWISE_FUNCTION(curl_slist_free_all);
  SPANWISE_FUNCTION(curl_multi_init);
  SPANWISE_FUNCTION(curl_multi_setopt);
  SPANWISE_FUNCTION(curl_multi_add_handle);
  SPANWISE_FUNCTION(curl_multi_remove_handle);
  SPANWISE_FUNCTION(curl_multi_perform);
  SPANWISE_FUNCTION(curl_multi_poll);
  SPANWISE_FUNCTION(curl_multi_info_read);
  SPANWISE_FUNCTION(curl_multi_cleanup);
};

struct Transfer {
  HttpClient::Request request;
  std::shared_ptr<curl_slist> headers;
  std::shared_ptr<CURL> handle;
  std::string received;
  // How much of that is known to hold no line break.
  size_t searched = 0;
  curl_off_t moved = 0;
  Stopwatch silence;
  std::optional<CURLcode> result;
};

size_t Receive(char* data, size_t /*one*/, size_t size, void* transfer) {
  static_cast<Transfer*>(transfer)->received.append(data, size);
  return size;
}

int Watch(void* pointer, curl_off_t /*size*/, curl_off_t down, curl_off_t /*size*/, curl_off_t up) {
  auto& transfer = *static_cast<Transfer*>(pointer);
  if (std::exchange(transfer.moved, down + up) != down + up) transfer.silence = {};
  return transfer.silence.Seconds() > HttpClient::kSilenceSeconds ? 1 : 0;
}

void GiveLines(Transfer& transfer) {
  std::string& text = transfer.received;
  size_t begin = 0;
  for (size_t end = text.find('\n', transfer.searched); end != text.npos;
       end = text.find('\n', begin = end + 1)) {
    if (end > begin) transfer.request.on_line(std::string_view(text).substr(begin, end - begin));
  }
  transfer.searched = text.erase(0, begin).size();
}

}  // namespace

struct HttpClient::State {
  const Curl curl = {};
  const std::shared_ptr<CURLM> multi = {curl.curl_multi_init(), curl.curl_multi_cleanup};
  std::list<Transfer> transfers;
};

HttpClient::HttpClient() : state_(std::make_unique<State>()) {
  state_->curl.curl_multi_setopt(state_->multi.get(), CURLMOPT_MAXCONNECTS, 4096L);
}

HttpClient::~HttpClient() = default;

void HttpClient::Post(Request request) {
  const Curl& curl = state_->curl;
  Transfer& transfer = state_->transfers.emplace_back(Transfer{std::move(request)});
  curl_slist* headers = curl.curl_slist_append(nullptr, "Content-Type: application/json");
  for (const std::string& header : transfer.request.headers)
    headers = curl.curl_slist_append(headers, header.c_str());
  transfer.headers = {headers, curl.curl_slist_free_all};
  transfer.handle = {curl.curl_easy_init(), [&state = *state_](CURL* handle) {
                       state.curl.curl_multi_remove_handle(state.multi.get(), handle);
                       state.curl.curl_easy_cleanup(handle);
                     }};
  const auto set = [&](CURLoption option, auto value) {
    curl.curl_easy_setopt(transfer.handle.get(), option, value);
  };
  const std::string& url = transfer.request.url;
  set(CURLOPT_URL, url.c_str());
  // A proxy's loopback is not ours.
  for (const char* host : {"://localhost:", "://127.0.0.1:", "://[::1]:"}) {
    if (url.find(host) != url.npos) set(CURLOPT_PROXY, "");
  }
  set(CURLOPT_HTTPHEADER, headers);
  set(CURLOPT_POSTFIELDS, transfer.request.body.data());
  set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(transfer.request.body.size()));
  set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_WRITEFUNCTION, Receive);
  set(CURLOPT_WRITEDATA, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);
  set(CURLOPT_XFERINFOFUNCTION, Watch);
  set(CURLOPT_XFERINFODATA, &transfer);
  curl.curl_multi_add_handle(state_->multi.get(), transfer.handle.get());
}

void HttpClient::Turn() {
  auto& [curl, multi, transfers] = *state_;
  int count = 0;
  curl.curl_multi_poll(multi.get(), nullptr, 0, 20, nullptr);
  curl.curl_multi_perform(multi.get(), &count);
  while (const CURLMsg* done = curl.curl_multi_info_read(multi.get(), &count)) {
    for (Transfer& transfer : transfers) {
      if (transfer.handle.get() == done->easy_handle) transfer.result = done->data.result;
    }
  }
  for (auto next = transfers.begin(); next != transfers.end();) {
    const auto transfer = next++;
    long status = 0;
    curl.curl_easy_getinfo(transfer->handle.get(), CURLINFO_RESPONSE_CODE, &status);
    if (status == 200) GiveLines(*transfer);
    const std::optional<CURLcode> result = transfer->result;
    if (!result) continue;
    Ending ending = {static_cast<int>(status), std::move(transfer->received)};
    if (result == CURLE_ABORTED_BY_CALLBACK) {
      ending = {0, Concatenate("it has sent nothing for ", kSilenceSeconds, " s")};
    } else if (result != CURLE_OK) {
      ending = {0, state_->curl.curl_easy_strerror(*result)};
    }
    const auto on_end = std::move(transfer->request.on_end);
    transfers.erase(transfer);
    on_end(ending);
  }
}

}  // namespace spanwise
