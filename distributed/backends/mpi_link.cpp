#include <map>

#include <lockstep/core/error.h>
#include <lockstep/distributed/backends/link.h>
#include <lockstep/distributed/backends/mpi_calls.h>
#include <lockstep/distributed/watchdog/uninterruptible.h>

namespace lockstep::detail {
namespace {

/// MPI counts are `int`.
constexpr int64_t kLongestMessage = int64_t{1} << 30U;
/// Every MPI allows the tags up to this. Our messages leave it to MPI_Comm_create_group, which may send with it.
constexpr int kCreationTag = 32767;

MPI_Datatype mpi_type_of(c10::ScalarType type) {
  if (type == c10::kFloat) return MPI_FLOAT;
  if (type == c10::kDouble) return MPI_DOUBLE;
  return type == c10::kInt ? MPI_INT32_T : MPI_INT64_T;
}

/// A partition as MPI takes it, with each element counted as `unit`.
struct MpiParts {
  std::vector<int> lengths, starts;

  MpiParts(const Partition& parts, int64_t unit) {
    for (int part = 0; part < parts.parts(); ++part) {
      lengths.push_back(static_cast<int>(parts.length(part) * unit));
      starts.push_back(static_cast<int>(parts.start(part) * unit));
    }
  }
};

/// It makes MPI's blocking calls, since only those have the tuned algorithms: Open MPI's nonblocking reduce-scatter
/// sends everything through one rank.
class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(Uninterruptible& guard, MPI_Comm communicator, int rank)
      : guard_(guard), communicator_(communicator), rank_(rank) {}

  void all_to_all(const Buffer& sent, const Partition& by_receiver, const Buffer& received,
                  const Partition& by_sender) override {
    const MpiParts out(by_receiver, sent.element_size());
    const MpiParts in(by_sender, sent.element_size());
    call(MPI_Alltoallv, "MPI_Alltoallv", sent.data, out.lengths.data(), out.starts.data(), MPI_BYTE, received.data,
         in.lengths.data(), in.starts.data(), MPI_BYTE);
  }

  void broadcast(const Buffer& buffer, int root) override {
    call(MPI_Bcast, "MPI_Bcast", buffer.data, static_cast<int>(buffer.bytes()), MPI_BYTE, root);
  }

  void all_reduce_sum(const Buffer& buffer) override {
    call(MPI_Allreduce, "MPI_Allreduce", MPI_IN_PLACE, buffer.data, static_cast<int>(buffer.count),
         mpi_type_of(buffer.type), MPI_SUM);
  }

  bool reduce_scatter_sum(const Buffer& whole, const Partition& parts) override {
    // In place, MPI would put the sums at the start of `whole`, over other elements.
    const Buffer own = parts.part_of(whole, rank_);
    if (std::ssize(sums_) <= own.bytes()) sums_.resize(own.bytes() + 1);
    call(MPI_Reduce_scatter, "MPI_Reduce_scatter", whole.data, sums_.data(), MpiParts(parts, 1).lengths.data(),
         mpi_type_of(whole.type), MPI_SUM);
    own.copy_from(sums_.data());
    return true;
  }

  bool all_gather(const Buffer& whole, const Partition& parts) override {
    const MpiParts bytes(parts, whole.element_size());
    call(MPI_Allgatherv, "MPI_Allgatherv", MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, whole.data, bytes.lengths.data(),
         bytes.starts.data(), MPI_BYTE);
    return true;
  }

  void free() { MPI_Comm_free(&communicator_); }

 private:
  template <class Function, class... Arguments>
  void call(Function function, const char* name, Arguments... arguments) {
    check_mpi(guard_.run([&] { return function(arguments..., communicator_); }), name);
  }

  Uninterruptible& guard_;
  MPI_Comm communicator_;
  int rank_;
  std::vector<std::byte> sums_;  ///< Never empty when in use, since MPI refuses a null pointer.
};

class MpiLink final : public Link {
 public:
  MpiLink(const std::shared_ptr<Health>& health, std::shared_ptr<MpiRanks> ranks)
      : health_(health), ranks_(std::move(ranks)), guard_(health) {}

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, int tag) override {
    requests_.clear();
    post(receives, tag, MPI_Irecv, "MPI_Irecv");
    const size_t receive_count = requests_.size();
    post(sends, tag, MPI_Isend, "MPI_Isend");
    complete_requests(requests_, [this](Seconds /*waited*/) { health_->check(); }, receive_count);
  }

  Communicator& among(const std::vector<int>& members, int rank) override {
    auto found = communicators_.find(members);
    if (found == communicators_.end()) found = communicators_.try_emplace(members, guard_, create(members), rank).first;
    return found->second;
  }

  [[nodiscard]] bool allows_own_thread() const override {
    int level = 0;
    MPI_Query_thread(&level);
    return level >= (ranks_->is_hosted ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED);
  }

  void close() override {
    for (auto& [members, communicator] : communicators_) communicator.free();
    communicators_.clear();
  }

 private:
  template <class Function>
  void post(std::span<const Transfer> transfers, int tag, Function function, const char* name) {
    for (const auto& [peer, buffer] : transfers) {
      for (int64_t first = 0; first < buffer.bytes(); first += kLongestMessage) {
        const auto length = static_cast<int>(std::min(kLongestMessage, buffer.bytes() - first));
        check_mpi(function(buffer.data + first, length, MPI_BYTE, peer, tag % kCreationTag, ranks_->communicator,
                           &requests_.emplace_back()),
                  name);
      }
    }
  }

  MPI_Comm create(const std::vector<int>& members) {
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group chosen = MPI_GROUP_NULL;
    MPI_Comm created = MPI_COMM_NULL;
    check_mpi(MPI_Comm_group(ranks_->communicator, &all), "MPI_Comm_group");
    check_mpi(MPI_Group_incl(all, static_cast<int>(members.size()), members.data(), &chosen), "MPI_Group_incl");
    check_mpi(guard_.run([&] { return MPI_Comm_create_group(ranks_->communicator, chosen, kCreationTag, &created); }),
              "MPI_Comm_create_group");
    MPI_Group_free(&chosen);
    MPI_Group_free(&all);
    return without_hierarchy(created);
  }

  /// Open MPI 5.0's hierarchical collectives crash or hang on a communicator with one rank on each node, where they
  /// have nothing to gain. Only a duplicate can be given the hint, which other MPIs ignore.
  MPI_Comm without_hierarchy(MPI_Comm original) {
    MPI_Info hints = MPI_INFO_NULL;
    MPI_Comm copy = MPI_COMM_NULL;
    check_mpi(MPI_Info_create(&hints), "MPI_Info_create");
    check_mpi(MPI_Info_set(hints, "ompi_comm_coll_preference", "^han"), "MPI_Info_set");
    check_mpi(guard_.run([&] { return MPI_Comm_dup_with_info(original, hints, &copy); }), "MPI_Comm_dup_with_info");
    MPI_Info_free(&hints);
    MPI_Comm_free(&original);
    check_mpi(MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    return copy;
  }

  std::shared_ptr<Health> health_;
  std::shared_ptr<MpiRanks> ranks_;
  Uninterruptible guard_;
  std::map<std::vector<int>, MpiCommunicator> communicators_;
  std::vector<MPI_Request> requests_;
};

}  // namespace

std::shared_ptr<Link> make_mpi_link(const std::shared_ptr<Health>& health, const std::shared_ptr<MpiRanks>& ranks) {
  return std::make_shared<MpiLink>(health, ranks);
}

}  // namespace lockstep::detail
