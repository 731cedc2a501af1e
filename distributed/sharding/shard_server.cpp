#include <lockstep/distributed/sharding/shard_server.h>

#include <algorithm>
#include <map>

#include <lockstep/torch_internals/thread_state.h>

namespace lockstep::detail {
namespace {

class ShardServers final : public RequestHandler {
 public:
  int64_t add(std::shared_ptr<ShardServer> server) {
    servers_[++added_] = std::move(server);
    return added_;
  }

  /// Which ranks' contributions meet decides the order of their sum, so it must not depend on what each has had to
  /// fetch: they wait until no rank fetches. The earliest then goes alone, for its rank to catch up.
  [[nodiscard]] std::vector<Call> choose(const std::vector<Call>& calls) const override {
    std::vector<Call> fetches;
    std::vector<Call> contributions;
    for (const Call& call : calls) {
      if (call.operation == Operation::Fetch && std::ranges::count(fetches, call) == 0) fetches.push_back(call);
      if (call.operation == Operation::Contribute) contributions.push_back(call);
    }
    if (!fetches.empty() || contributions.empty()) return fetches;
    return {std::ranges::min(contributions, {}, &Call::leading_shape)};
  }

  void serve(Group& group, const Call& request, const at::Tensor& own) override {
    const auto server = servers_.find(ShardRequest::of(request).server);
    if (server == servers_.end())
      fail("another rank still uses a sharded model that this one has destroyed. Keep it alive on every rank");
    const Unobserved unobserved;  // It is no part of the code that it interrupts.
    server->second->serve(group, request, own);
  }

  void note_meeting() override {
    std::erase_if(servers_, [](const auto& entry) { return entry.second.use_count() == 1; });
  }

  [[nodiscard]] bool expects_requests() const override { return !servers_.empty(); }

 private:
  std::map<int64_t, std::shared_ptr<ShardServer>> servers_;
  int64_t added_ = 0;
};

}  // namespace

int64_t add_server(const World& world, const std::shared_ptr<ShardServer>& server) {
  int64_t number = 0;
  Dispatch::checked_call(world, {.label = Label("sharding a model")}, [&](Collectives& /*ranks*/) {
    std::unique_ptr<RequestHandler>& servers = Dispatch::shared_group(world)->request_handler;
    if (!servers) servers = std::make_unique<ShardServers>();
    number = dynamic_cast<ShardServers&>(*servers).add(server);
  });
  return number;
}

}  // namespace lockstep::detail
