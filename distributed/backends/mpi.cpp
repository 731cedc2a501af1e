// Starting and ending MPI, and meeting through it.

#include <array>
#include <atomic>
#include <cstdlib>
#include <numeric>

#include <lockstep/core/environment.h>
#include <lockstep/core/error.h>
#include <lockstep/distributed/backends/backoff.h>
#include <lockstep/distributed/backends/link.h>
#include <lockstep/distributed/backends/mpi_calls.h>

namespace lockstep::detail {
namespace {

std::atomic<bool> may_finalize = false;

/// A failed job may leave some, and any further call could then make them write to freed buffers.
std::atomic<bool> has_open_requests = false;

void finalize_at_exit() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (may_finalize && !has_open_requests && finalized == 0) MPI_Finalize();
}

/// Starts MPI unless the program has.
void start_mpi() {
  int started = 0;
  MPI_Initialized(&started);
  if (started != 0) return;
  int level = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level), "MPI_Init_thread");
  if (std::atexit(finalize_at_exit) != 0) fail("cannot register MPI_Finalize to run at exit");
}

void complete_joining(MPI_Request& request, Seconds timeout) {
  complete_requests({&request, 1}, [&](Seconds waited) {
    if (waited > timeout)
      fail("not all ranks joined through MPI within ", timeout.count(),
           " s. Its requests cannot be withdrawn, so the program must end");
  });
}

class MpiRendezvous final : public Rendezvous {
 public:
  explicit MpiRendezvous(std::shared_ptr<MpiRanks> ranks) : ranks_(std::move(ranks)) {
    MPI_Comm_rank(ranks_->communicator, &rank_);
    MPI_Comm_size(ranks_->communicator, &size_);
  }

  std::string consult(const std::string& message, const Judge& judge, Seconds timeout) override {
    MPI_Comm communicator = ranks_->communicator;
    MPI_Request request = MPI_REQUEST_NULL;
    const auto complete = [&](int status, const char* function) {
      check_mpi(status, function);
      complete_joining(request, timeout);
    };
    auto length = static_cast<int>(message.size());
    std::vector<int> lengths(rank_ == 0 ? size_ : 0);
    std::vector<int> starts(lengths.size());
    complete(MPI_Igather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, 0, communicator, &request), "MPI_Igather");
    std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
    std::string all(std::reduce(lengths.begin(), lengths.end()), '\0');
    complete(MPI_Igatherv(message.data(), length, MPI_CHAR, all.data(), lengths.data(), starts.data(), MPI_CHAR, 0,
                          communicator, &request),
             "MPI_Igatherv");

    if (rank_ == 0) {
      std::vector<std::string> messages(size_);
      for (int rank = 0; rank < size_; ++rank) messages[rank] = all.substr(starts[rank], lengths[rank]);
      const std::vector<std::string> replies = judge(messages);
      for (int rank = 0; rank < size_; ++rank) lengths[rank] = static_cast<int>(replies[rank].size());
      std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
      all = join(replies, "");
    }
    complete(MPI_Iscatter(lengths.data(), 1, MPI_INT, &length, 1, MPI_INT, 0, communicator, &request), "MPI_Iscatter");
    std::string reply(length, '\0');
    complete(MPI_Iscatterv(all.data(), lengths.data(), starts.data(), MPI_CHAR, reply.data(), length, MPI_CHAR, 0,
                           communicator, &request),
             "MPI_Iscatterv");
    return reply;
  }

 private:
  std::shared_ptr<MpiRanks> ranks_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace

void check_mpi(int status, const char* function) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail(function, " failed: ", text.data());
}

void complete_requests(std::span<MPI_Request> requests, const std::function<void(Seconds waited)>& check_patience,
                       size_t receives) {
  const auto are_done = [&] {
    int done = 0;
    check_mpi(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
              "MPI_Testall");
    return done != 0;
  };
  try {
    for (Backoff backoff(true); !are_done();) {
      if (backoff.spin()) continue;
      const Seconds waited = backoff.waited();
      check_patience(waited);
      std::this_thread::sleep_for(std::min(waited / 1000, Seconds(0.002)));
    }
  } catch (...) {
    for (MPI_Request& request : requests.first(receives)) {
      if (request != MPI_REQUEST_NULL) MPI_Cancel(&request);
    }
    int done = 0;
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
    if (done == 0) has_open_requests = true;
    throw;
  }
}

std::optional<std::string> mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

void set_mpi_variables() {
  int started = 0;
  MPI_Initialized(&started);
  if (started != 0) return;
  // Within one node, Open MPI's TCP transport carries nothing, yet it listens on every interface and may warn.
  const std::optional<std::string> size = process_variable("OMPI_COMM_WORLD_SIZE");
  if (size && process_variable("OMPI_COMM_WORLD_LOCAL_SIZE") == size && !process_variable("SLURM_STEP_NUM_TASKS")) {
    setenv("OMPI_MCA_btl", "^tcp", 0);
  }
  // A collective on the communication thread would otherwise spin on a core that backward needs.
  setenv("OMPI_MCA_mpi_yield_when_idle", "1", 0);
}

std::shared_ptr<MpiRanks> launched_mpi_ranks(int rank, int size, Seconds timeout) {
  start_mpi();
  int mpi_rank = 0;
  int mpi_size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &mpi_rank);
  MPI_Comm_size(MPI_COMM_WORLD, &mpi_size);
  if (mpi_rank != rank || mpi_size != size) {
    fail("the launcher made this rank ", rank, " of ", size, ", but MPI sees rank ", mpi_rank, " of ", mpi_size,
         ". Start it with the mpirun of ", mpi_version().value_or("MPI"), ", or use --backend gloo");
  }
  return duplicate_ranks(MPI_COMM_WORLD, timeout);
}

std::shared_ptr<MpiRanks> duplicate_ranks(MPI_Comm communicator, Seconds timeout) {
  if (has_open_requests) fail("MPI cannot be used again in a process whose job has failed. Start the program again");
  auto ranks = std::make_shared<MpiRanks>();
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Comm_idup(communicator, &ranks->communicator, &request), "MPI_Comm_idup");
  complete_joining(request, timeout);
  check_mpi(MPI_Comm_set_errhandler(ranks->communicator, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return ranks;
}

void release_mpi_ranks(MpiRanks& ranks) {
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized == 0) MPI_Comm_free(&ranks.communicator);
}

std::unique_ptr<Rendezvous> make_mpi_rendezvous(const std::shared_ptr<MpiRanks>& ranks) {
  return std::make_unique<MpiRendezvous>(ranks);
}

void allow_mpi_finalize(bool allowed) {
  may_finalize = allowed;
}

}  // namespace lockstep::detail
