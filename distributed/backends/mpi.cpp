#include <mpi.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <numeric>

#include <lockstep/core/environment.h>
#include <lockstep/core/error.h>
#include <lockstep/distributed/backends/backoff.h>
#include <lockstep/distributed/backends/link.h>

namespace lockstep::detail {
namespace {

/// MPI counts are `int`.
constexpr int64_t kLongestMessage = int64_t{1} << 30U;
/// The largest tag that every MPI must allow.
constexpr int kLargestTag = 32767;

std::atomic<bool> may_finalize = false;

/// Requests cannot be withdrawn, so after a failure any further MPI call could write to their freed buffers.
std::atomic<bool> has_open_requests = false;

void check(int status, const char* function) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail(function, " failed: ", text.data());
}

void finalize_at_exit() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (may_finalize && !has_open_requests && finalized == 0) MPI_Finalize();
}

/// Starts MPI unless the program has, and returns a communicator that the program's own messages cannot meet.
MPI_Comm start_mpi() {
  int started = 0;
  int level = 0;
  MPI_Initialized(&started);
  if (started == 0) {
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level), "MPI_Init_thread");
    if (std::atexit(finalize_at_exit) != 0) fail("cannot register MPI_Finalize to run at exit");
  }
  check(MPI_Query_thread(&level), "MPI_Query_thread");
  if (level < MPI_THREAD_SERIALIZED) {
    fail("MPI grants thread level ", level,
         ", but Lockstep needs MPI_THREAD_SERIALIZED. If the program starts MPI "
         "itself, ask MPI_Init_thread for that level");
  }
  MPI_Comm communicator = MPI_COMM_NULL;
  check(MPI_Comm_dup(MPI_COMM_WORLD, &communicator), "MPI_Comm_dup");
  check(MPI_Comm_set_errhandler(communicator, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return communicator;
}

MPI_Comm communicator_for(int rank, int size) {
  if (has_open_requests) fail("MPI cannot be used again in a process whose job has failed. Start the program again");
  static MPI_Comm communicator = start_mpi();
  int mpi_rank = 0;
  int mpi_size = 0;
  MPI_Comm_rank(communicator, &mpi_rank);
  MPI_Comm_size(communicator, &mpi_size);
  if (mpi_rank != rank || mpi_size != size) {
    fail("the launcher made this rank ", rank, " of ", size, ", but MPI sees rank ", mpi_rank, " of ", mpi_size,
         ". Start it with the mpirun of ", mpi_version().value_or("MPI"), ", or use --backend gloo");
  }
  return communicator;
}

/// Polls, since MPI makes progress only inside its calls and a blocking one cannot be interrupted.
void complete(std::span<MPI_Request> requests, const std::function<void(Seconds waited)>& check_patience) {
  has_open_requests = true;
  for (Backoff backoff(true);;) {
    int done = 0;
    check(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE), "MPI_Testall");
    if (done != 0) break;
    if (backoff.spin()) continue;
    const Seconds waited = backoff.waited();
    check_patience(waited);
    std::this_thread::sleep_for(std::min(waited / 1000, Seconds(0.002)));
  }
  has_open_requests = false;
}

class MpiRendezvous final : public Rendezvous {
 public:
  MpiRendezvous(int rank, int size) : communicator_(communicator_for(rank, size)), size_(size) {}

  std::vector<std::string> all_gather(const std::string& message, Seconds timeout) override {
    const auto check_patience = [&](Seconds waited) {
      if (waited > timeout) fail("not all ranks joined through MPI within ", timeout.count(), " s");
    };
    const auto length = static_cast<int>(message.size());
    std::vector<int> lengths(size_);
    std::array<MPI_Request, 1> request{};
    check(MPI_Iallgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, communicator_, request.data()),
          "MPI_Iallgather");
    complete(request, check_patience);

    std::vector<int> starts(size_);
    std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
    std::string all(starts.back() + lengths.back(), '\0');
    check(MPI_Iallgatherv(message.data(), length, MPI_CHAR, all.data(), lengths.data(), starts.data(), MPI_CHAR,
                          communicator_, request.data()),
          "MPI_Iallgatherv");
    complete(request, check_patience);

    std::vector<std::string> messages(size_);
    for (int rank = 0; rank < size_; ++rank) messages[rank] = all.substr(starts[rank], lengths[rank]);
    return messages;
  }

 private:
  MPI_Comm communicator_;
  int size_;
};

class MpiLink final : public Link {
 public:
  MpiLink(std::shared_ptr<Health> health, int rank, int size)
      : health_(std::move(health)), communicator_(communicator_for(rank, size)) {}

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, int tag) override {
    requests_.clear();
    post(receives, tag, MPI_Irecv, "MPI_Irecv");
    post(sends, tag, MPI_Isend, "MPI_Isend");
    complete(requests_, [this](Seconds /*waited*/) { health_->check(); });
  }

 private:
  template <class Function>
  void post(std::span<const Transfer> transfers, int tag, Function function, const char* name) {
    for (const auto& [peer, buffer] : transfers) {
      for (int64_t first = 0; first < buffer.bytes(); first += kLongestMessage) {
        const auto length = static_cast<int>(std::min(kLongestMessage, buffer.bytes() - first));
        check(function(buffer.data + first, length, MPI_BYTE, peer, tag % kLargestTag, communicator_,
                       &requests_.emplace_back()),
              name);
      }
    }
  }

  std::shared_ptr<Health> health_;
  MPI_Comm communicator_;
  std::vector<MPI_Request> requests_;
};

}  // namespace

std::optional<std::string> mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

/// Within one node, Open MPI's TCP transport carries nothing, yet it listens on every interface and may warn.
void set_mpi_variables() {
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0 && process_variable("OMPI_COMM_WORLD_LOCAL_SIZE") == process_variable("OMPI_COMM_WORLD_SIZE") &&
      !process_variable("SLURM_STEP_NUM_TASKS")) {
    setenv("OMPI_MCA_btl", "^tcp", 0);
  }
}

std::unique_ptr<Rendezvous> make_mpi_rendezvous(int rank, int size) {
  return std::make_unique<MpiRendezvous>(rank, size);
}

std::shared_ptr<Link> make_mpi_link(const std::shared_ptr<Health>& health, int rank, int size) {
  return std::make_shared<MpiLink>(health, rank, size);
}

void allow_mpi_finalize(bool allowed) {
  may_finalize = allowed;
}

}  // namespace lockstep::detail
