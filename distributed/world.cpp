#include <lockstep/distributed/world.h>

#include <algorithm>
#include <set>

#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep {

using detail::Buffer;
using detail::Call;
using detail::Collectives;
using detail::Dispatch;
using detail::Group;
using detail::Operation;
using detail::Plan;

namespace {

template <class T>
Buffer buffer_of_number(T& value) {
  return {reinterpret_cast<std::byte*>(&value), 1, c10::CppTypeToScalarType<T>::value};
}

}  // namespace

World::World(const WorldOptions& options)
    : job_(detail::start_job(detail::detect_launch(), options)), group_(job_->everyone()) {}

World::World(std::shared_ptr<detail::Job> job, std::shared_ptr<Group> group)
    : job_(std::move(job)), group_(std::move(group)) {}

World World::alone() {
  return Dispatch::world_of(std::make_shared<detail::Job>());
}

int World::rank() const {
  return group_->rank();
}

int World::size() const {
  return group_->size();
}

int World::local_rank() const {
  return group_->layout().local_rank_of_rank[rank()];
}

int World::local_size() const {
  return static_cast<int>(group_->layout().neighbours_of(rank()).size());
}

int World::node() const {
  return group_->layout().node_of_rank[rank()];
}

int World::node_count() const {
  return group_->layout().node_count();
}

at::Device World::device() const {
  return job_->device();
}

Backend World::backend() const {
  return job_->options().backend;
}

bool World::uses_shared_memory() const {
  return group_->uses_shared_memory();
}

const std::optional<ExactMode>& World::exact() const {
  return job_->options().exact;
}

bool World::is_rank_ordered() const {
  return job_->options().rank_ordered;
}

Seconds World::timeout() const {
  return job_->options().timeout;
}

uint64_t World::seed() const {
  return job_->options().seed;
}

void World::set_seed(uint64_t seed) const {
  job_->set_seed(seed);
}

bool World::in_scope(Scope scope) const {
  return group_->in_scope(scope, rank());
}

World World::labelled(std::string_view label) const {
  World copy = *this;
  copy.label_ = detail::Label(label);
  return copy;
}

std::ostream& operator<<(std::ostream& stream, const World& world) {
  stream << world.size() << (world.size() == 1 ? " rank" : " ranks");
  if (world.node_count() > 1) stream << " on " << world.node_count() << " nodes";
  stream << ", over " << to_string(world.backend()) << (world.uses_shared_memory() ? " and shared memory" : "");
  if (!world.device().is_cpu()) stream << ", using " << c10::DeviceTypeName(world.device().type(), true);
  if (const auto& exact = world.exact()) stream << ", in exact pieces of " << exact->piece_size;
  return stream;
}

void World::barrier() const {
  Dispatch::run(*this, Plan{{}, std::mem_fn(&Group::barrier)});
}

std::future<void> World::barrier_async() const {
  return Dispatch::submit(*this, Plan{{}, std::mem_fn(&Group::barrier)});
}

template <class T>
T World::reduce_number(T value, ReduceOp op) const {
  const Buffer buffer = buffer_of_number(value);
  detail::check_reduction(buffer.type, op);
  Dispatch::run(*this, Plan{Call{.operation = Operation::AllReduce, .reduce_op = op, .type = buffer.type},
                            [&](Group& group, const Call& call) { group.all_reduce(call, buffer); }});
  return value;
}

template <class T>
T World::broadcast_number(T value, int root) const {
  detail::check_root(*this, root);
  const Buffer buffer = buffer_of_number(value);
  Dispatch::run(*this, Plan{Call{.operation = Operation::Broadcast, .type = buffer.type, .root = root},
                            [&](Group& group, const Call& call) { group.broadcast(call, buffer); }});
  return value;
}

template <class T>
std::vector<T> World::gather_numbers(T value) const {
  const Buffer buffer = buffer_of_number(value);
  std::vector<T> values(size());
  const auto work = [&](Group& group, const Call& call) {
    group.checked_call(call, buffer, [&](Collectives& /*ranks*/) {
      for (int member = 0; member < group.size(); ++member) values[member] = group.attached_value<T>(member);
    });
  };
  // A tensor of no dimensions travels differently, so the call has to differ from that one's.
  Dispatch::run(*this, Plan{Call{.operation = Operation::AllGather}.on(buffer.type, std::array<int64_t, 1>{1}), work});
  return values;
}

template int64_t World::reduce_number(int64_t, ReduceOp) const;
template double World::reduce_number(double, ReduceOp) const;
template int64_t World::broadcast_number(int64_t, int) const;
template double World::broadcast_number(double, int) const;
template std::vector<int64_t> World::gather_numbers(int64_t) const;
template std::vector<double> World::gather_numbers(double) const;

std::string World::broadcast(std::string_view text, int root) const {
  detail::check_root(*this, root);
  const auto work = [&](Group& group, const Call& call) {
    return std::move(group.all_gather(call, group.rank() == root ? text : "")[root]);
  };
  return Dispatch::run(*this, Plan{Call{.operation = Operation::Broadcast, .root = root}, work});
}

std::vector<std::string> World::all_gather(std::string_view text) const {
  return Dispatch::run(*this, Plan{Call{.operation = Operation::AllGather},
                                   [&](Group& group, const Call& call) { return group.all_gather(call, text); }});
}

World World::split(int color) const {
  if (color < 0) detail::fail("split() needs a color from 0 up, not ", color, ". subgroup() can leave ranks out");
  return {job_, Dispatch::run(*this, Plan{Call{.operation = Operation::Split}, [&](Group& group, const Call& call) {
                                            return group.split(call, color, 0);
                                          }})};
}

std::optional<World> World::subgroup(const std::vector<int>& ranks) const {
  for (const int member : ranks) detail::check_root(*this, member);
  if (ranks.empty() || std::set(ranks.begin(), ranks.end()).size() != ranks.size()) {
    detail::fail("subgroup() needs one or more ranks, each once, not [", detail::join(ranks), ']');
  }
  const auto place = static_cast<int>(std::ranges::find(ranks, rank()) - ranks.begin());
  const int color = std::cmp_less(place, ranks.size()) ? 0 : -1;
  // As the call's shape, the list is compared across ranks.
  const Call listed =
      Call{.operation = Operation::Split}.on(at::kInt, std::vector<int64_t>(ranks.begin(), ranks.end()));
  auto members = Dispatch::run(
      *this, Plan{listed, [&](Group& group, const Call& call) { return group.split(call, color, place); }});
  return members ? std::optional(World(job_, std::move(members))) : std::nullopt;
}

void World::rank_zero_first(const std::function<void()>& work, Scope first) const {
  const auto run_if = [&](bool is_turn) {
    if (is_turn) {
      const detail::NarrowScope scope(*group_, first, "a rank_zero_first section");
      work();
    }
    labelled("a rank_zero_first section").barrier();
  };
  run_if(in_scope(first));
  run_if(!in_scope(first));
}

}  // namespace lockstep
