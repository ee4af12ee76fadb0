#include "data/tokens/other_formats.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>
#include "io/bytes.h"
#include "io/text.h"

namespace tandem::detail {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kFloats = "floating-point numbers";
// With fewer values, real tokens could look like anything by chance.
constexpr int kFewestValues = 16;

struct Magic {
  std::string_view bytes;
  std::string_view format;
  std::size_t offset = 0;
};

// None is shorter than two 16-bit tokens, but for gzip's.
constexpr Magic kMagics[] = {
    {"\x8a\xd8\x34\x01"sv, "an llm.c evaluation file"},
    {"\xc8\xd7\x34\x01"sv, "an llm.c tokenizer"},
    {"\xc6\xd7\x34\x01"sv, "an llm.c model"},
    {"\x1f\x8b\x08"sv, "compressed with gzip twice"},
    {"\x28\xb5\x2f\xfd"sv, "compressed with zstd"},
    {"\x50\x2a\x4d\x18"sv, "compressed with zstd"},
    {"\xfd\x37zXZ"sv, "compressed with xz"},
    {"1AY&SY"sv, "compressed with bzip2", 4},
    {"\x04\x22\x4d\x18"sv, "compressed with lz4"},
    {"\xff\x06\0\0sNaPpY"sv, "compressed with Snappy"},
    {"PK\x03\x04"sv, "a zip archive, such as torch.save and numpy.savez write"},
    {"7z\xbc\xaf\x27\x1c"sv, "a 7z archive"},
    {"Rar!\x1a\x07"sv, "a RAR archive"},
    {"ustar\0"sv, "a tar archive", 257},
    {"ustar  \0"sv, "a tar archive", 257},
    {"PAR1\x15"sv, "a Parquet file"},
    {"ARROW1\0"sv, "an Arrow file"},
    {"Obj\x01"sv, "an Avro file"},
    {"\x89HDF\r\n"sv, "an HDF5 file"},
    {"SQLite format 3\0"sv, "an SQLite database"},
    {"MATLAB 5.0 MAT-file,"sv, "a MATLAB file"},
    {"GGUF\x02\0"sv, "a GGUF model"},
    {"GGUF\x03\0"sv, "a GGUF model"},
    {"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"sv, "a file of torch.save"},
    {"\x89PNG\r\n"sv, "a PNG image"},
    {"\xff\xd8\xff\xe0"sv, "a JPEG image"},
    {"\xff\xd8\xff\xe1"sv, "a JPEG image"},
    {"\xff\xd8\xff\xdb"sv, "a JPEG image"},
    {"\xff\xd8\xff\xee"sv, "a JPEG image"},
    {"GIF87a"sv, "a GIF image"},
    {"GIF89a"sv, "a GIF image"},
    {"II*\0\x08\0\0\0"sv, "a TIFF image"},
    {"MM\0*\0\0\0\x08"sv, "a TIFF image"},
    {"WEBPVP8"sv, "a WebP image", 8},
    {"WAVEfmt "sv, "a WAV file", 8},
    {"OggS\0"sv, "an Ogg file"},
    {"fLaC\0"sv, "a FLAC file"},
    {"ftypisom"sv, "an MP4 file", 4},
    {"ftypmp4"sv, "an MP4 file", 4},
    {"%PDF-"sv, "a PDF file"},
    {"\177ELF"sv, "a program"},
    {"version https://git-lfs"sv, "a Git LFS pointer, not the data"},
    {kMegatronMagic, "a Megatron index without its .bin file"}};

bool has_at(std::string_view head, std::size_t offset, std::string_view bytes) {
  return head.size() >= offset && head.substr(offset).starts_with(bytes);
}

bool is_safetensors(const Blob& file, std::string_view head) {
  return has_at(head, 8, "{") && std::cmp_less(little_endian(head.substr(0, 8)), file.size()) &&
         (head.find("\"dtype\"") != std::string_view::npos ||
          head.find("\"__metadata__\"") != std::string_view::npos);
}

// The first two bytes are a common token too, so the first opcode and the last must fit as well.
bool is_pickle(const Blob& file, std::string_view head) {
  return head.size() > 3 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5 &&
         "\x95]}(cXB"sv.find(head[2]) != std::string_view::npos &&
         file.some(file.size() - 1, 1) == ".";
}

/// Of the UTF-8 character at the start of `bytes`; 0 if there is none, or a control character.
std::size_t character_length(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return lead >= ' ' || (lead >= '\b' && lead <= '\r') || lead == '\x1b' ? 1 : 0;
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  const auto follows = [](unsigned char byte) { return byte >> 6 == 2; };
  return length >= 2 && length <= 4 && std::ranges::all_of(bytes.substr(1, length - 1), follows)
             ? std::min(length, bytes.size())
             : 0;
}

bool is_mostly_utf8(std::string_view bytes) {
  std::size_t stray = 0;
  for (auto rest = bytes; !rest.empty();) {
    const auto length = character_length(rest);
    stray += length == 0 ? 1 : 0;
    rest.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return stray * 50 <= bytes.size();
}

/// The upper 16 bits of each number of `width` bytes, but for zeros.
std::vector<std::uint64_t> upper_halves(std::span<const std::string> probes, std::size_t width) {
  std::vector<std::uint64_t> halves;
  for (const std::string_view probe : probes) {
    for (auto end = width; end <= probe.size(); end += width) {
      const auto half = little_endian(probe.substr(end - 2, 2));
      if ((half & 0x7fff) != 0) halves.push_back(half);
    }
  }
  return halves;
}

// Nearly all lie between 2^-24 and 2^24 as fp32 or bf16, which a fifth of 16-bit values do.
bool have_usual_exponents(const std::vector<std::uint64_t>& halves) {
  const auto usual = std::ranges::count_if(halves, [](std::uint64_t half) {
    const auto exponent = (half >> 7) & 0xff;
    return exponent >= 127 - 24 && exponent <= 127 + 24;
  });
  return std::ssize(halves) >= kFewestValues && usual * 100 >= std::ssize(halves) * 95;
}

// Real numbers crowd into a few powers of two, and have both signs or thin out towards zero. Token
// ids from a narrow range, such as a codec's, do neither; nor do those of text, which crowd at 0.
bool are_spread_like_reals(const std::vector<std::uint64_t>& halves, int mantissa_bits) {
  constexpr int kCrowd = 8;
  const auto count = std::ssize(halves);
  std::array<std::int64_t, 256> by_exponent = {};
  std::int64_t negative = 0;
  for (const auto half : halves) {
    ++by_exponent[(half & 0x7fff) >> mantissa_bits];
    negative += half >= 0x8000 ? 1 : 0;
  }
  std::int64_t crowd = 0;
  for (auto at = by_exponent.begin() + 1; at + kCrowd <= by_exponent.end(); ++at)
    crowd = std::max(crowd, std::reduce(at, at + kCrowd));
  if (count < 2 * std::int64_t{kFewestValues} || crowd * 100 < count * 90) return false;
  if (std::min(negative, count - negative) * 5 >= count) return true;
  const auto peak = std::ranges::max_element(by_exponent);
  return count >= 8 * std::int64_t{kFewestValues} && *peak * 4 >= count &&
         peak - by_exponent.begin() > 4 && peak[-3] * 2 < *peak && peak[-4] > 0;
}

bool are_floats(std::span<const std::string> probes) {
  const auto halves = upper_halves(probes, 2);
  if (are_spread_like_reals(halves, 10)) return true;
  if (have_usual_exponents(halves) && are_spread_like_reals(halves, 7)) return true;
  // The lower half of a wider number is zero or anything, so it does not look like the upper one.
  const auto fp32 = upper_halves(probes, 4);
  if (have_usual_exponents(halves) && halves.size() * 2 > fp32.size() * 3) return false;
  return have_usual_exponents(fp32) || have_usual_exponents(upper_halves(probes, 8));
}

}  // namespace

std::string_view format_by_magic(const Blob& file, std::string_view head) {
  for (const auto& [bytes, format, offset] : kMagics) {
    if (has_at(head, offset, bytes)) return format;
  }
  if (head.starts_with("\xff\xff\xff\xff") && has_at(head, 8, "\x10\0\0\0\0\0"sv))
    return "an Arrow file";
  if (head.starts_with("\x5d\0\0"sv) && has_at(head, 5, std::string(8, '\xff')))
    return "compressed with LZMA";
  if (is_safetensors(file, head)) {
    return head.find("\"offsets\"") != std::string_view::npos
               ? "a safetensors file (conversations are read from a local folder of their own)"
               : "a safetensors file";
  }
  return is_pickle(file, head) ? "a Python pickle" : "";
}

std::string_view format_by_suffix(std::string_view name) {
  constexpr std::pair<std::string_view, std::string_view> kSuffixes[] = {
      {".safetensors .gguf .onnx .pt .pth .ckpt .pb .msgpack .h5 ", "a file of tensors"},
      {".pkl .pickle .joblib ", "a Python pickle"},
      {".tfrecord .tfrecords .mds .arrow .feather .parquet .orc .mdb ", "a file of records"},
      {".zip .npz .tar .br .lzma .zst .xz .bz2 .lz4 .z ", "an archive or compressed"},
      {".jpg .jpeg .png .bmp .tif .tiff .ppm .pgm .heic .avif ", "an image"},
      {".mp3 .mp4 .m4a .wav .flac .avi .mkv .mov .webm ", "sound or video"},
      {".f16 .f32 .f64 .fvecs .fbin ", kFloats}};
  if (name.ends_with(".gz")) name.remove_suffix(3);
  const auto dot = name.rfind('.');
  if (dot == std::string_view::npos) return {};
  const auto suffix = lower_case(name.substr(dot));
  for (const auto& [suffixes, format] : kSuffixes) {
    if (suffixes.find(suffix + ' ') != std::string_view::npos) return format;
  }
  return {};
}

std::string_view format_by_values(std::span<const std::string> probes) {
  const auto& head = probes.front();
  if (std::ssize(head) >= 2 * std::int64_t{kFewestValues} &&
      std::ranges::all_of(probes, is_mostly_utf8) &&
      head.find_first_not_of(head.substr(0, 2)) != std::string::npos) {
    return "text";
  }
  return are_floats(probes) ? kFloats : "";
}

// Text in Latin-1, GBK or Shift JIS is not UTF-8, but has as few control characters. UTF-8 may have
// more, such as the \x01 between Hive's fields, though still fewer than one-byte tokens have.
std::string_view format_if_not_text(const std::string& head) {
  if (is_mostly_utf8(head)) return {};
  if (are_floats({&head, 1}) && head.find_first_of(" \n") == std::string::npos) return kFloats;
  std::string rest = head;
  const auto controls = std::erase_if(rest, [](char c) {
    return static_cast<unsigned char>(c) < ' ' && character_length({&c, 1}) == 0;
  });
  const std::size_t bytes_per_control = is_mostly_utf8(rest) ? 8 : 50;
  return controls > 2 && controls * bytes_per_control > head.size() ? "binary data" : "";
}

}  // namespace tandem::detail
