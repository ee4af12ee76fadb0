#include "model_files.h"

#include <fstream>
#include <set>

#include "tandem/error.h"

namespace llama {

namespace fs = std::filesystem;
using tandem::Error;

std::string read_text(const fs::path& path, std::uintmax_t most_mib) {
  if (!fs::is_regular_file(path)) throw Error("there is no such file");
  if (fs::file_size(path) > most_mib << 20) throw Error("it is over ", most_mib, " MiB long");
  std::string text(fs::file_size(path), '\0');
  if (!std::ifstream(path).read(text.data(), std::ssize(text))) throw Error("it cannot be read");
  if (path.filename().string().starts_with("tokenizer.model")) return text;  // which is binary
  if (text.find('\0') != std::string::npos) throw Error("it is not UTF-8 text; save it as that");
  // These files come out with an export, and transformers refuses a byte-order mark.
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  return text;
}

bool holds_vocabulary(const std::string& name) {
  return name == "tokenizer.json" || name.starts_with("tokenizer.model") || name == "vocab.json" ||
         name == "tekken.json";
}

bool is_tokenizer_file(const std::string& name) {
  static const std::set<std::string> kOthers = {"tokenizer_config.json", "special_tokens_map.json",
                                                "added_tokens.json",     "merges.txt",
                                                "chat_template.jinja",   "chat_template.json"};
  return holds_vocabulary(name) || kOthers.contains(name);
}

}  // namespace llama
