#include <lockstep/launch/nodes/admission.h>

#include <unistd.h>

#include <algorithm>
#include <iterator>

#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/launch/output.h>

namespace lockstep::launch {

using detail::concat;

namespace {

// Both sides send kChallenge and a token. The guest answers "PROOF TRAIT...". If the proof is right, node 0 answers
// "PROOF +DESCRIPTION" or "PROOF -OBJECTION", and otherwise kWrongProof.
constexpr std::string_view kChallenge = "lockstep-challenge ";
constexpr const char* kWrongProof = "no";

// So that connections that say nothing cannot use up node 0's descriptors.
constexpr size_t kMostApplicants = 256;
constexpr Seconds kTimeToApply{10};

/// Jobs without a secret have the same one.
detail::Secret admission_secret(const Options& options) {
  return options.secret.value_or(detail::Secret("none")).derive("admission");
}

std::optional<std::string> challenge_in(const std::string& line) {
  return line.starts_with(kChallenge) ? std::optional(line.substr(kChallenge.size())) : std::nullopt;
}

/// What a side signs. It differs between the sides, so that neither can hand back the other's proof.
std::string statement_of(std::string_view side, const std::string& of_host, const std::string& of_guest) {
  return concat(side, '\n', of_host, '\n', of_guest);
}

std::string program_name(const Options& options) {
  return std::filesystem::path(options.command.front()).filename();
}

/// Something in which the launchers of one job are alike.
struct Trait {
  std::string signature;
  std::string objection;
};

/// Nodes that the user has numbered may run what they like, and those of a named job may differ in their arguments.
std::vector<Trait> traits_of(const Options& options) {
  std::string arguments;
  for (const std::string& word : std::span(options.command).subspan(1)) {
    if (word != "--resume") arguments += word + '\0';  // An endpoint that comes back may be given it.
  }
  const detail::Secret secret = admission_secret(options).derive("traits");
  const bool is_numbered = options.node_rank.has_value();
  const std::string nodes = options.is_elastic() ? concat(options.least_nodes, ':', options.nodes) : "";
  const std::string own_port = ". Give each job its own port";
  return {{secret.sign(concat(nodes, ' ', is_numbered, ' ', options.job_name)),
           options.is_elastic() ? "has another --nnodes or --rdzv-id"
                                : "has another --rdzv-id or --rdzv-backend, or is not elastic"},
          {secret.sign(is_numbered ? "" : program_name(options)), "runs another program" + own_port},
          {secret.sign(is_numbered || !options.job_name.empty() ? "" : arguments),
           "has other arguments" + own_port + ". If the nodes of one job must differ in them, give all one --rdzv-id"}};
}

std::string describe_job(const Options& options) {
  std::error_code error;
  return concat("the job of ", quote(program_name(options)), " that process ", getpid(), " of ",
                quote(detail::first_line_of("/proc/sys/kernel/hostname")), " started in ",
                quote(std::filesystem::current_path(error).string()));
}

}  // namespace

Doorkeeper::Doorkeeper(const Options& options, detail::Descriptor listener)
    : options_(options), listener_(std::move(listener)) {}

std::vector<detail::Channel> Doorkeeper::admit() {
  while (applicants_.size() < kMostApplicants) {
    detail::Descriptor connection = detail::accept_from(listener_, Seconds(0));
    if (!connection) break;
    Applicant& applicant = applicants_.emplace_back(Applicant{detail::Channel(std::move(connection))});
    applicant.channel.send(concat(kChallenge, applicant.own_challenge));
  }
  std::vector<detail::Channel> admitted;
  for (auto applicant = applicants_.begin(); applicant != applicants_.end();) {
    const std::optional<bool> has_passed = examine(*applicant);
    if (has_passed == true) admitted.push_back(std::move(applicant->channel));
    applicant = has_passed.has_value() ? applicants_.erase(applicant) : std::next(applicant);
  }
  return admitted;
}

std::vector<int> Doorkeeper::descriptors() const {
  std::vector<int> descriptors;
  if (applicants_.size() < kMostApplicants) descriptors.push_back(listener_.get());
  for (const Applicant& applicant : applicants_) descriptors.push_back(applicant.channel.socket().get());
  return descriptors;
}

std::optional<bool> Doorkeeper::examine(Applicant& applicant) {
  detail::Channel& channel = applicant.channel;
  std::optional<std::string> line = channel.receive();
  if (line && !applicant.its_challenge) {
    applicant.its_challenge = challenge_in(*line);
    if (!applicant.its_challenge) return false;
    line = channel.receive();
  }
  if (!line || !applicant.its_challenge) {
    const bool may_yet = channel.open() && std::chrono::steady_clock::now() - applicant.arrival < kTimeToApply;
    return may_yet ? std::nullopt : std::optional(false);
  }

  const detail::Secret secret = admission_secret(options_);
  const std::vector<Trait> traits = traits_of(options_);
  const std::vector<std::string> words = detail::split(line->substr(0, 1000), ' ');
  if (words.size() != 1 + traits.size() ||
      !secret.has_signed(statement_of("guest", applicant.own_challenge, *applicant.its_challenge), words[0])) {
    channel.send(kWrongProof);
    if (!std::exchange(has_told_of_stranger_, true)) say("turned away a launcher that lacks this job's secret");
    return false;
  }
  const std::string proof = secret.sign(statement_of("host", applicant.own_challenge, *applicant.its_challenge));
  for (size_t i = 0; i < traits.size(); ++i) {
    if (words[1 + i] == traits[i].signature) continue;
    channel.send(concat(proof, " -", describe_job(options_), ", which ", traits[i].objection));
    return false;
  }
  channel.send(concat(proof, " +", describe_job(options_)));
  return true;
}

std::optional<std::string> seek_admission(const Options& options, detail::Channel& channel, Seconds patience) {
  const std::string there = concat("at ", quote(options.master_address), ", port ", options.master_port, ", ");
  const std::string own_challenge = detail::random_token();
  channel.send(concat(kChallenge, own_challenge));
  const std::optional<std::string> opening = channel.receive(patience);
  if (!opening) return std::nullopt;
  const std::optional<std::string> its_challenge = challenge_in(*opening);
  if (!its_challenge) throw Refused("what listens ", there, "is no launcher of this release. Choose another port");

  const detail::Secret secret = admission_secret(options);
  std::string application = secret.sign(statement_of("guest", *its_challenge, own_challenge));
  for (const Trait& trait : traits_of(options)) application += ' ' + trait.signature;
  channel.send(application);
  const std::optional<std::string> answer = channel.receive(patience);
  if (!answer) return std::nullopt;
  const size_t space = answer->find(' ');
  if (space == std::string::npos ||
      !secret.has_signed(statement_of("host", *its_challenge, own_challenge), answer->substr(0, space))) {
    throw Refused("the job ", there, "has another secret than this launcher, ", options.secret_origin,
                  ". Give all nodes the same ", detail::kSecretVariable);
  }
  const std::string verdict = printable(answer->substr(space + 1, 2000));
  if (!verdict.starts_with('+')) throw Refused(there, "is ", verdict.substr(std::min<size_t>(1, verdict.size())));
  return verdict.substr(1);
}

}  // namespace lockstep::launch
