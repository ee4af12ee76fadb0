#include "train/terminal.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include <string>
#include <utility>

#include "io/environment.h"
#include "io/text.h"

namespace tandem::detail {
namespace {

/// From /proc/PID/stat.
struct ProcessStatus {
  explicit ProcessStatus(pid_t process) {
    std::string line;
    std::getline(std::ifstream(concat("/proc/", process, "/stat")), line);
    // The program's name, in parentheses, may hold any character.
    std::istringstream fields(line.substr(line.rfind(')') + 1));
    char state = 0;
    pid_t session = 0;
    fields >> state >> parent >> group >> session >> controlling_terminal >> foreground_group;
  }

  pid_t parent = 0;
  pid_t group = 0;
  dev_t controlling_terminal = 0;
  pid_t foreground_group = -1;
};

}  // namespace

Terminal::Terminal(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}

std::optional<Terminal> Terminal::find() {
  struct stat own = {};
  if (isatty(STDOUT_FILENO) == 0 || fstat(STDOUT_FILENO, &own) != 0) return std::nullopt;
  if (environment_variable("TERM") == "dumb") return std::nullopt;
  for (pid_t process = getpid(); process > 0;) {
    const ProcessStatus status(process);
    const auto path = concat("/proc/", process, "/fd/1");
    struct stat output = {};
    if (stat(path.c_str(), &output) != 0 || !S_ISCHR(output.st_mode)) break;
    if (output.st_rdev == status.controlling_terminal) {
      if (status.group != status.foreground_group) break;
      return Terminal(Descriptor(open(path.c_str(), O_WRONLY | O_NOCTTY | O_CLOEXEC)));
    }
    if (output.st_rdev != own.st_rdev) break;
    process = status.parent;  // which may be a wrapper, such as a shell script
  }
  return std::nullopt;
}

int Terminal::columns() const {
  winsize size = {};
  return ioctl(descriptor_.get(), TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
}

}  // namespace tandem::detail
