#include "engine/gpu_choice.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <map>
#include <mutex>
#include <system_error>

#include "backend/open.h"
#include "core/check.h"
#include "engine/self_check.h"

namespace halfbyte {
namespace {

constexpr double kCheckSeconds = 120;

/// Appends all that comes until the writer closes, and returns false if time runs out first.
bool read_until_closed(int descriptor, double seconds, std::string& text) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  while (Clock::now() < deadline) {
    pollfd wanted{descriptor, POLLIN, 0};
    if (poll(&wanted, 1, 50) <= 0) continue;
    std::array<char, 1024> piece{};
    const ssize_t count = read(descriptor, piece.data(), piece.size());
    if (count == 0) return true;
    if (count > 0) text.append(piece.data(), count);
  }
  return false;
}

/// Calls `find_fault` unless these kernels have a verdict already.
std::string fault_of(const std::string& kernels, const std::function<std::string()>& find_fault) {
  static std::mutex mutex;
  static std::map<std::string, std::string> verdicts;
  const std::scoped_lock lock(mutex);
  if (!verdicts.contains(kernels)) verdicts.emplace(kernels, find_fault());
  return verdicts.at(kernels);
}

}  // namespace

std::string check_in_child(const std::filesystem::path& program, const std::string& kernels, double seconds) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category(), "pipe");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  std::array words = {program.string(), kernels};
  const std::array<char*, 3> arguments = {words[0].data(), words[1].data(), nullptr};
  pid_t child = 0;
  const int error = posix_spawn(&child, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  std::string said;
  const bool has_ended = read_until_closed(ends[0], seconds, said);
  close(ends[0]);
  if (error != 0)
    return concat("cannot run ", program.string(), ": ", std::generic_category().message(error));

  if (!has_ended) kill(child, SIGKILL);
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (!has_ended) return concat("the check did not end within ", seconds, " s");
  if (WIFSIGNALED(status)) return concat("the check was ended by signal ", WTERMSIG(status));
  if (said == kCheckPassed) return {};
  return said.empty() ? concat("the check ended with status ", WEXITSTATUS(status)) : said;
}

std::string choose_gpu_kernels(const std::string& asked, int major,
                               const std::function<std::string(const std::string& kernels)>& find_fault,
                               std::vector<std::string>& warnings) {
  constexpr int kConsumerBlackwell = 12;
  std::string kernels = asked.empty() && major == kConsumerBlackwell ? "fp4" : asked;
  if (!kernels.starts_with("fp4")) return kernels;
  if (const std::string fault = find_fault(kernels); !fault.empty()) {
    require(asked.empty(), "engine.gpu_kernels is ", asked, ", and those cannot be used: ", fault);
    warnings.push_back(concat("using the portable kernels, and not the FP4 tensor cores: ", fault,
                              "; `halfbyte doctor` prints what a report needs"));
    return "portable";
  }
  if (kernels != "fp4") warnings.emplace_back("the fp4-emulated kernels are for tests, and are very slow");
  return kernels;
}

std::unique_ptr<Backend> open_checked_gpu(BackendOptions options, std::vector<std::string>& warnings) {
  const auto in_child = [](const std::string& kernels) {
    return fault_of(kernels,
                    [&] { return check_in_child(beside_library("halfbyte_check"), kernels, kCheckSeconds); });
  };
  options.kernels = choose_gpu_kernels(options.kernels, require_usable_gpu().major, in_child, warnings);
  std::unique_ptr<Backend> backend = open_cuda_backend(options);
  if (backend->kernels() != "portable") return backend;
  // Nothing stands in for these, so they need no process of their own.
  try {
    fault_of("portable", [&] { return self_check(*backend), std::string(); });
  } catch (const std::runtime_error& error) {
    refuse(
        backend->description(), " failed the self-check: ", error.what(),
        ". Halfbyte has not been run on this kind of GPU; please report what `halfbyte doctor` prints, and "
        "use --device cpu");
  }
  return backend;
}

}  // namespace halfbyte
