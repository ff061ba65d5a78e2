#include "tests/rpc/support.h"

#ifdef COSTEP_HAS_ZEROMQ

#include <array>

#include "costep/rpc/zeromq/security.h"

namespace costep::rpc::test {
namespace {

using detail::Socket;

/// Whether a client on loopback, set up by `prepare`, gets a frame through.
template <class Prepare>
bool gets_in(Prepare prepare) {
  const auto hub = detail::make_hub();
  detail::Security security(hub, "the secret of this job", "salt");
  Socket server(hub, ZMQ_DEALER);
  std::optional<Socket> monitor;
  Socket client(hub, ZMQ_DEALER);
  security.protect_server(server);
  prepare(security, client);
  monitor = client.monitor(ZMQ_EVENT_DISCONNECTED);
  client.connect(server.bind("tcp://127.0.0.1:*"));
  client.send("hello");
  bool arrived = false;
  EXPECT_TRUE(eventually([&] {
    security.admit_clients();
    detail::Frame frame;
    arrived = server.receive(frame);
    return arrived || monitor->receive(frame);
  }));
  return arrived;
}

TEST(Security, OnlyTheJobsClientKeyGetsIn) {
  EXPECT_TRUE(gets_in([](const auto& security, Socket& client) {
    security.protect_client(client);
  }));
  EXPECT_FALSE(gets_in([](const auto& security, Socket& client) {
    security.protect_client(client);  // It does know the server's key.
    std::array<char, 41> public_key{};
    std::array<char, 41> secret_key{};
    zmq_curve_keypair(public_key.data(), secret_key.data());
    client.set(ZMQ_CURVE_PUBLICKEY, public_key.data());
    client.set(ZMQ_CURVE_SECRETKEY, secret_key.data());
  }));
  EXPECT_FALSE(gets_in([](const auto&, Socket& client) {
    detail::Security(detail::make_hub(), "the secret of this job", "other job")
        .protect_client(client);
  }));
}

}  // namespace
}  // namespace costep::rpc::test

#else

namespace costep::rpc::test {
namespace {

// Without ZeroMQ there is one thing to check, and the other tests are skipped.
class WithoutZeroMq : public testing::Environment {
  void SetUp() override {
    ASSERT_THAT([] { Agent("alone", {}); },
                fails_with<UsageError>("libzmq3-dev"));
    GTEST_SKIP() << "this build has no RPC";
  }
};

[[maybe_unused]] const auto* const kWithoutZeroMq =
    testing::AddGlobalTestEnvironment(new WithoutZeroMq);

}  // namespace
}  // namespace costep::rpc::test

#endif
