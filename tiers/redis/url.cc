#include "tiers/redis/url.h"

#include <sys/un.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "tiers/redis/redis.h"

namespace embertier {
namespace redis {
namespace {

using Text = absl::string_view;

absl::Status Bad(Text problem) {
  return absl::InvalidArgumentError(absl::StrCat("the Redis URL ", problem));
}

// Removes from `text` all up to and including the first `mark`, and gives what came before it.
Text TakeUntil(Text& text, char mark) {
  const Text head = text.substr(0, text.find(mark));
  text.remove_prefix(std::min(text.size(), head.size() + 1));
  return head;
}

// A '%' that starts no escape stands for itself.
std::string Unescape(Text text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    const Text hex = text.substr(i + 1, text[i] == '%' ? 2 : 0);
    unsigned char byte = 0;
    const bool escape =
        std::from_chars(hex.data(), hex.data() + hex.size(), byte, 16).ptr - hex.data() == 2;
    plain += escape ? static_cast<char>(byte) : text[i];
    if (escape) i += 2;
  }
  return plain;
}

absl::Status ParseDatabase(Text text, int& database) {
  if (text.empty() || (absl::SimpleAtoi(text, &database) && database >= 0)) return {};
  return Bad("has a database that is not a number; write it as in redis://host:6379/0");
}

absl::StatusOr<Address> ParseAddress(Text text, int default_port) {
  Address address{.port = default_port};
  const bool bracketed = absl::ConsumePrefix(&text, "[");
  const bool closed = !bracketed || absl::StrContains(text, ']');
  address.host = std::string(TakeUntil(text, bracketed ? ']' : ':'));
  const auto legal = [&](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(bracketed ? ":.%" : ".-_", c);
  };
  if (!closed || address.host.empty() || !std::ranges::all_of(address.host, legal) ||
      (bracketed && !text.empty() && !absl::ConsumePrefix(&text, ":"))) {
    return Bad("has no valid host; write it as in redis://host:6379 or redis://[::1]:6379");
  }
  if (!text.empty() &&
      (!absl::SimpleAtoi(text, &address.port) || address.port < 1 || address.port > 65535)) {
    return Bad("has a port that is not a number from 1 to 65535");
  }
  return address;
}

absl::Status ParseQuery(Text query, bool sentinel, Url& url) {
  while (!query.empty()) {
    Text value = TakeUntil(query, '&');
    const Text key = TakeUntil(value, '=');
    if (key == "db") {
      RETURN_IF_ERROR(ParseDatabase(value, url.login.database));
    } else if (key == "password") {
      url.login.password = Unescape(value);
    } else if (sentinel && key == "sentinel_user") {
      url.sentinel_login.user = Unescape(value);
    } else if (sentinel && key == "sentinel_password") {
      url.sentinel_login.password = Unescape(value);
    } else {
      return Bad(
          "has an unknown option; there are db and password, and with Sentinel also sentinel_user "
          "and sentinel_password");
    }
  }
  return {};
}

absl::Status ParseServers(Text place, bool sentinel, Url& url) {
  Text hosts = TakeUntil(place, '/');
  do {
    ASSIGN_OR_RETURN(Address seed, ParseAddress(TakeUntil(hosts, ','), sentinel ? 26379 : 6379));
    url.seeds.push_back(std::move(seed));
  } while (!hosts.empty());
  if (sentinel) {
    url.master = Unescape(TakeUntil(place, '/'));
    if (url.master.empty()) {
      return Bad("names no master; write it as in redis+sentinel://host:26379/mymaster");
    }
  }
  return ParseDatabase(absl::StripSuffix(place, "/"), url.login.database);
}

}  // namespace

std::string Address::Text() const {
  if (port == 0) return host;
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

absl::StatusOr<Url> ParseUrl(std::string_view text) {
  Text rest = absl::StripAsciiWhitespace(Absl(text));
  const std::string scheme = absl::AsciiStrToLower(TakeUntil(rest, ':'));
  const bool sentinel = scheme == "redis+sentinel" || scheme == "rediss+sentinel";
  if (!(sentinel || scheme == "redis" || scheme == "rediss" || scheme == "unix") ||
      !absl::ConsumePrefix(&rest, "//")) {
    return Bad(
        "must start with redis://, rediss://, redis+sentinel://, rediss+sentinel:// or unix://");
  }
  Url url{.tls = absl::StartsWith(scheme, "rediss"), .printable = scheme + "://"};

  // The last '@' ends the login, so that most passwords need no escapes.
  if (const size_t at = rest.rfind('@'); at != Text::npos) {
    Text login = rest.substr(0, at);
    rest.remove_prefix(at + 1);
    if (login.find('=', login.find('?')) != Text::npos) {
      return Bad("is ambiguous; in a password, write '@' as %40 and '?' as %3F");
    }
    if (absl::StrContains(login, ':')) {
      const Text user = TakeUntil(login, ':');
      url.login.user = Unescape(user);
      absl::StrAppend(&url.printable, user, ":");
    }
    url.login.password = Unescape(login);
    url.printable += "***@";
  }

  const Text place = TakeUntil(rest, '?');
  absl::StrAppend(&url.printable, place);
  if (scheme == "unix") {
    const std::string path = Unescape(place);
    if (!absl::StartsWith(path, "/") || path.size() >= sizeof(sockaddr_un::sun_path) ||
        absl::StrContains(path, '\0')) {
      return Bad("needs an absolute path of under 108 bytes, as in unix:///run/redis.sock");
    }
    url.seeds.push_back({.host = path});
  } else {
    RETURN_IF_ERROR(ParseServers(place, sentinel, url));
  }
  const int database_in_path = url.login.database;
  RETURN_IF_ERROR(ParseQuery(rest, sentinel, url));
  if (url.login.database != database_in_path) {
    absl::StrAppend(&url.printable, "?db=", url.login.database);
  }
  return url;
}

}  // namespace redis

std::string WithoutPassword(std::string_view url) {
  const absl::StatusOr<redis::Url> parsed = redis::ParseUrl(url);
  return parsed.ok() ? parsed->printable : "***";
}

}  // namespace embertier
