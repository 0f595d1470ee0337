#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <unistd.h>

#include <csignal>

#include "tests/tiers/redis/helpers.h"
#include "tiers/redis/keyspace.h"
#include "tiers/redis/url.h"

namespace embertier::test {
namespace {

void ExpectWorks(const RedisConfig& config) {
  const std::vector<Key> keys = KeysFrom(0, 3000);
  const auto home = OpenHome(config);
  ASSERT_OK(WriteVersion(*home, keys, 1));
  EXPECT_EQ(Value(ReadVersions(*home, keys)), AtVersion(keys, 1));
}

testing::AssertionResult Hides(const absl::Status& status, const std::string& secret) {
  if (!status.ok() && status.ToString().find(secret) == std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << status;
}

TEST(RedisUrl, ReadsEachForm) {
  const redis::Url plain = Value(redis::ParseUrl(" Redis://me:p%40s/s:@w@db.example/3\n"));
  EXPECT_EQ(plain.seeds, (std::vector<redis::Address>{{"db.example", 6379}}));
  EXPECT_EQ(plain.login.user, "me");
  EXPECT_EQ(plain.login.password, "p@s/s:@w");
  EXPECT_EQ(plain.login.database, 3);
  EXPECT_FALSE(plain.tls);

  const redis::Url sentinel =
      Value(redis::ParseUrl("rediss+sentinel://a,[::1]:7/main/2?sentinel_password=x%26"));
  EXPECT_EQ(sentinel.seeds, (std::vector<redis::Address>{{"a", 26379}, {"::1", 7}}));
  EXPECT_EQ(sentinel.master, "main");
  EXPECT_EQ(sentinel.sentinel_login.password, "x&");
  EXPECT_EQ(sentinel.login.database, 2);
  EXPECT_TRUE(sentinel.tls);

  const redis::Url local = Value(redis::ParseUrl("unix://word@/a%20b/r.sock?db=1"));
  EXPECT_EQ(local.seeds, (std::vector<redis::Address>{{"/a b/r.sock", 0}}));
  EXPECT_EQ(local.login.password, "word");
  EXPECT_EQ(local.login.database, 1);
}

TEST(RedisUrl, RefusesMalformedOnesWithoutQuotingThem) {
  for (const char* url :
       {"", "secret", "http://:secret@h", "redis:/:secret@h", "redis://", "redis://:secret@",
        "redis://me:secret", "redis://h:0", "redis://h:65536", "redis://h/secret", "redis://h/-1",
        "redis://[::1", "redis://::1", "redis://a b", "redis://h?secret", "unix://secret",
        "redis://h?password=a@secret", "redis+sentinel://:secret@h"}) {
    EXPECT_TRUE(Fails(redis::ParseUrl(url).status(), Code::kInvalidArgument, "Redis URL")) << url;
    EXPECT_TRUE(Hides(redis::ParseUrl(url).status(), "secret"));
    EXPECT_EQ(WithoutPassword(url), "***");
  }
}

TEST(RedisUrl, PrintsWithoutPasswords) {
  EXPECT_EQ(WithoutPassword("redis://h:1/2"), "redis://h:1/2");
  EXPECT_EQ(WithoutPassword("redis://me:a@b/c@h"), "redis://me:***@h");
  EXPECT_EQ(WithoutPassword("rediss://secret@h"), "rediss://***@h");
  EXPECT_EQ(WithoutPassword("unix:///r.sock?password=secret&db=2"), "unix:///r.sock?db=2");
}

TEST(RedisKeys, SlotsAreTheClusters) { EXPECT_EQ(redis::SlotOf("123456789"), 0x31c3); }

TEST(RedisConnection, LogsInAndNeverShowsThePassword) {
  const RedisServer server({"--requirepass", "open-sesame"});
  const std::string address = "127.0.0.1:" + std::to_string(server.port());
  EXPECT_TRUE(Fails(ProbeRedis(Patient(server.url()), true), Code::kUnauthenticated, "password"));
  const absl::Status wrong = ProbeRedis(Patient("redis://:guess@" + address), true).status();
  EXPECT_TRUE(Fails(wrong, Code::kUnauthenticated, address));
  EXPECT_TRUE(Hides(wrong, "guess"));
  ExpectWorks(Patient("redis://:open-sesame@" + address));
  EXPECT_TRUE(Hides(ProbeRedis(Patient("redis://:open-sesame@" + address + "/99"), true).status(),
                    "sesame"));
}

TEST(RedisConnection, UsesItsUserAndDatabase) {
  const RedisServer server;
  AddDocumentedUser(server, "trainer", "a writer");
  AddDocumentedUser(server, "server", "a read-only table");
  const std::string place = ":p%40ss@127.0.0.1:" + std::to_string(server.port()) + "/5";
  ExpectWorks(Patient("redis://trainer" + place));
  EXPECT_EQ(server.Info("db0"), "");
  EXPECT_NE(server.Info("db5"), "");
  const RedisConfig serving = Patient("redis://server" + place);
  EXPECT_EQ(Value(ScanVersions(*OpenHome(serving, ReaderSpec()))).size(), 3000);
  EXPECT_TRUE(Fails(OpenRedisHome(serving, TestStoreSpec()), Code::kPermissionDenied, "ACL rules"));
}

TEST(RedisConnection, UsesAUnixSocket) {
  const TempDir folder;
  const std::string path = folder / "s";
  if (path.size() > 100) GTEST_SKIP() << "TMPDIR is too long for a socket's path";
  const RedisServer server({"--unixsocket", path});
  ExpectWorks(Patient("unix://" + path));
}

// A key, and a certificate for `names` that is its own authority, in one file.
void WriteCertificate(const std::string& path, const char* names) {
  const std::unique_ptr<EVP_PKEY, void (*)(EVP_PKEY*)> key(EVP_EC_gen("P-256"), EVP_PKEY_free);
  const std::unique_ptr<X509, void (*)(X509*)> owner(X509_new(), X509_free);
  X509* certificate = owner.get();
  X509_set_version(certificate, 2);
  X509_gmtime_adj(X509_getm_notBefore(certificate), -86400);
  X509_gmtime_adj(X509_getm_notAfter(certificate), 86400);
  X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "O", MBSTRING_ASC,
                             reinterpret_cast<const unsigned char*>(names), -1, -1, 0);
  X509_set_issuer_name(certificate, X509_get_subject_name(certificate));
  X509_set_pubkey(certificate, key.get());
  X509_EXTENSION* extension = X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name, names);
  X509_add_ext(certificate, extension, -1);
  X509_EXTENSION_free(extension);
  ASSERT_GT(X509_sign(certificate, key.get(), EVP_sha256()), 0);
  const std::unique_ptr<BIO, void (*)(BIO*)> file(BIO_new_file(path.c_str(), "w"), BIO_free_all);
  PEM_write_bio_X509(file.get(), certificate);
  PEM_write_bio_PrivateKey(file.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr);
}

TEST(RedisConnection, SpeaksTlsAndChecksTheCertificate) {
  const TempDir folder;
  const std::string right = folder / "right.pem";
  const std::string other = folder / "other.pem";
  WriteCertificate(right, "IP:127.0.0.1");
  WriteCertificate(other, "DNS:other.invalid");
  const ReservedPort port;
  RedisServer server({"--tls-port", port.text(), "--tls-cert-file", right, "--tls-key-file", right,
                      "--tls-ca-cert-file", right});
  RedisConfig config = Patient("rediss://127.0.0.1:" + port.text());
  EXPECT_TRUE(Fails(ProbeRedis(config, true), Code::kUnauthenticated, "tls_ca"));
  config.tls_ca = folder / "missing.pem";
  EXPECT_TRUE(Fails(ProbeRedis(config, true), Code::kInvalidArgument, "missing.pem"));
  config.tls_ca = right;
  EXPECT_TRUE(Fails(ProbeRedis(config, true), Code::kUnavailable, "TLS"));  // It wants ours too.
  config.tls_cert = config.tls_key = right;
  ExpectWorks(config);
  {
    // Far more than a socket's buffers hold, and across a closed connection.
    constexpr size_t kWide = 1 << 20;
    StoreSpec spec = TestStoreSpec(kWide);
    spec.name = "wide";
    const auto home = OpenHome(config, spec);
    server.Command({"CLIENT", "KILL", "TYPE", "normal"});
    ASSERT_OK(WriteVersion(*home, KeysFrom(0, 12), 1, kWide));
    EXPECT_EQ(Value(ReadVersions(*home, KeysFrom(0, 12), kWide)), AtVersion(KeysFrom(0, 12), 1));
  }

  WriteText(right, ReadText(other));
  server.Restart();
  config.tls_ca = other;
  EXPECT_TRUE(Fails(ProbeRedis(config, true), Code::kUnauthenticated, "not for 127.0.0.1"));
  config.url = server.url();
  EXPECT_TRUE(Fails(ProbeRedis(config, true), Code::kInvalidArgument, "rediss://"));
}

TEST(RedisConnection, ReconnectsAfterTheServerClosesIdleConnections) {
  const RedisServer server({"--timeout", "1"});
  const RedisConfig config = Patient(server.url());
  const std::vector<Key> keys = KeysFrom(0, 100);
  ASSERT_OK(WriteVersion(*OpenHome(config), keys, 1));
  const auto reader = OpenHome(config, ReaderSpec());
  const auto copies = OpenCopies(config, Named("copies"));
  ASSERT_OK(WriteVersion(*copies, keys, 2));
  ASSERT_TRUE(Eventually([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    return server.Info("connected_clients") == "1";
  }));
  EXPECT_EQ(Value(ReadVersions(*reader, keys)), AtVersion(keys, 1));
  EXPECT_OK(SettledRead(*copies, keys));
}

TEST(RedisConnection, AServerThatHangsUpInTheMiddleOfAWriteRaisesNoSignal) {
  ASSERT_NE(std::signal(SIGPIPE, SIG_DFL), SIG_ERR);
  const RedisServer server({"--proto-max-bulk-len", "1mb"});
  constexpr size_t kTooWide = 2 << 20;
  const auto copies = OpenCopies(Patient(server.url()), TestStoreSpec(kTooWide));
  EXPECT_FALSE(WriteVersion(*copies, KeysFrom(0, 8), 1, kTooWide).ok());
}

TEST(RedisConnection, TwoHundredTablesShareAFewConnections) {
  const RedisServer server({"--maxclients", "64"});
  const std::vector<Key> keys = KeysFrom(0, 20);
  std::vector<std::unique_ptr<Home>> homes(200);
  for (size_t i = 0; i < homes.size(); ++i) {
    homes[i] = OpenHome(Patient(server.url()), Named(std::to_string(i)));
  }
  {
    std::vector<std::jthread> threads(100);
    for (size_t t = 0; t < threads.size(); ++t) {
      threads[t] = std::jthread([&, t] {
        for (const size_t i : {2 * t, 2 * t + 1}) EXPECT_OK(WriteVersion(*homes[i], keys, i));
      });
    }
  }
  for (size_t i = 0; i < homes.size(); ++i) {
    EXPECT_EQ(Value(ReadVersions(*homes[i], keys)), AtVersion(keys, i));
  }
  EXPECT_EQ(server.Info("rejected_connections"), "0");
  homes.clear();
  EXPECT_TRUE(Eventually([&] { return server.Info("connected_clients") == "1"; }));
}

}  // namespace
}  // namespace embertier::test
