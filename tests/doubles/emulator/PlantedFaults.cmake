# Writes planted_faults.cpp: copies of the kernels' sources, with one fault each.

set(planted_code "")
set(planted_list "")

# In the kernel `kernel` of `source`.cu, which the table's `operation` launches, the text `right`
# becomes `wrong`. It may lie in the prelude. The copy is in `planted_format`.
function(plant operation kernel fault source right wrong)
  set(text "")
  foreach(name prelude ${source})
    set(path "${PROJECT_SOURCE_DIR}/runtime/src/kernels/cuda/${name}.cu")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
    file(READ "${path}" part)
    string(APPEND text "${part}")
  endforeach()
  string(FIND "${text}" "${right}" place)
  if(place EQUAL -1)
    message(FATAL_ERROR "${source}.cu no longer has '${right}', where a test plants a fault")
  endif()
  string(REPLACE "${right}" "${wrong}" text "${text}")
  # The file's other kernels become templates that nothing uses.
  string(REPLACE "TANDEM_KERNEL(" "UNUSED_KERNEL(" text "${text}")
  string(REPLACE "UNUSED_KERNEL(${kernel}," "TANDEM_KERNEL(${kernel}," text "${text}")
  set(name ${kernel}_${fault})
  string(APPEND planted_code "#undef TANDEM_FORMAT\n#define TANDEM_FORMAT ${planted_format}\n")
  string(APPEND planted_code "namespace ${name} {\nconstexpr const char* kPlanted = \"${name}\";\n${text}}\n")
  set(planted_code "${planted_code}" PARENT_SCOPE)
  set(entry "\"${operation}\", \"tandem_${kernel}_${planted_format}\", \"${name}\"")
  set(planted_list "${planted_list}{${entry}},\n" PARENT_SCOPE)
endfunction()

set(planted_format Fp32)
foreach(kernel norm norm_general norm_backward norm_backward_general)
  string(REPLACE _general "" operation ${kernel})
  plant(${operation} ${kernel} barrier norm "__syncthreads();  // all warps have written" "")
  plant(${operation} ${kernel} amax norm "word & 0x7fffffffU" "word")
endforeach()
plant(norm_backward norm_backward second_barrier norm "__syncthreads();  // all have read" "//")
plant(norm norm index norm "own_column() < a.width" "own_column() <= a.width")
plant(norm norm_general index norm "i < count ? read" "i <= count ? read")
plant(norm_backward norm_backward index norm "row < a.rows" "row <= a.rows")
plant(norm_backward norm_backward_general index norm "column + i >= a.width" "column + i > a.width")
plant(norm_backward column_sums barrier norm "__syncthreads();  // all rows are in" "")
plant(norm_backward column_sums index norm "other = 1" "other = 2")
plant(swiglu swiglu index gate "if (i < count) write" "if (i <= count) write")
plant(swiglu_backward swiglu_backward index gate "a.dx, of_gate + a.width" "a.dx, of_gate + a.width - 1")
plant(geglu geglu activation gate "gate_all<Gelu, false>" "gate_all<Silu, false>")
plant(geglu_backward geglu_backward slope gate "0.2140644488F" "0.0713548163F")
plant(swiglu swiglu_amax missing gate "amax.include(y);" "")
plant(geglu geglu_amax missing gate "amax.finish();" "")
plant(swiglu_backward swiglu_backward_amax half gate "amax.include(gate);" "")
plant(geglu_backward geglu_backward_amax half gate "amax.include(up);" "")
plant(rotary rotary amax rotary "amax.finish();" "")
plant(qk_norm_backward qk_norm_backward amax qk_norm "amax.include(gradient);" "")
plant(norm norm offset norm "(gain.at[i] + a.gain_offset)" "gain.at[i]")
plant(rotary rotary rest rotary "(2 * a.half) + past" "a.half + past")
plant(rotary rotary_general table rotary "(batch * a.table_stride) + " "")
foreach(kernel qk_norm qk_norm_backward)
  plant(${kernel} ${kernel} barrier qk_norm "__syncthreads();  // all warps have written" "")
  plant(${kernel} ${kernel} lanes qk_norm "distance = a.lanes / 2" "distance = a.lanes / 4")
endforeach()
plant(qk_norm qk_norm partial qk_norm "within < 2 * a.half" "within <= 2 * a.half")
plant(qk_norm_backward qk_norm_backward sines qk_norm "a.sin, table + distance" "a.sin, table + 0 * distance")
plant(rotary rotary index rotary "item < items" "item < items - 1")
plant(rotary rotary_general index rotary "a.half + kVector - 1" "a.half - 1")
plant(cross_entropy cross_entropy barrier cross_entropy "__syncthreads();  // all warps have written" "")
plant(cross_entropy cross_entropy index cross_entropy "i == place" "i == place + 1")
plant(cross_entropy cross_entropy end cross_entropy "column + kVector <= a.classes" "column + kVector <= a.classes + 1")
plant(cross_entropy cross_entropy_scaled slope cross_entropy "(1 - (bent * bent))" "(1 - bent)")
plant(squared_norm squares barrier update "__syncthreads();  // all warps have written" "")
plant(squared_norm squares index update "first_chunk <= blockIdx.x" "first_chunk < blockIdx.x")
plant(squared_norm total barrier update "__syncthreads();  // the round before is done" "")
plant(squared_norm total index update "i < a.count" "i < a.count - 1")
plant(adamw count_step index update "index >= a.slices.count" "index >= a.slices.count - 1")
plant(adamw adamw index update "? begin + kChunk :" "? begin + kChunk - 1 :")
plant(sgd sgd index update "? begin + kChunk :" "? begin + kChunk + 1 :")

set(planted_format Bf16)
plant(norm norm amax_of_pairs norm "word & 0x7fff7fffU" "word & 0x7fffU")
plant(squared_norm squares vectors update "at += kUsualThreads * kVector" "at += kUsualThreads * 4")
plant(adamw adamw halves update "bits >> 16 << (kBits * (i % kPerWord))" "bits >> 16")
plant(sgd sgd noise update "static_cast<unsigned short>(noise.at[i]" "static_cast<unsigned>(noise.at[i]")
plant(round_to_bf16 round_to_bf16 index rounding "static_cast<Key>(first)" "static_cast<unsigned>(first)")
plant(round_to_bf16 round_to_bf16 quarter rounding "a.quarter" "0")
plant(to_fp8 to_fp8 barrier fp8 "__syncthreads();  // the tile is whole" "")
plant(to_fp8 to_fp8 stride fp8 "* matrix.row_stride" "* matrix.width")
plant(transpose_fp8 transpose_fp8 bytes fp8 "lower_right, 0x7632" "lower_right, 0x7623")
plant(transpose_fp8 transpose_fp8 padding fp8 "i < patch.rows" "i <= patch.rows")
plant(raise_amaxes raise_amaxes index fp8 "amax.finish(chunk.slice.scale)" "amax.finish()")
plant(raise_amax raise_amaxes barrier fp8 "__syncthreads();  // all warps have written" "")
plant(slices_to_fp8 slices_to_fp8 end fp8 "at + i < chunk.end" "at + i <= chunk.end")
plant(slices_to_fp8 slices_to_fp8 rounding fp8 "unpack(pack(vector)), scale" "vector, scale")

set(planted_faults "${CMAKE_CURRENT_BINARY_DIR}/planted_faults.cpp")
file(CONFIGURE OUTPUT "${planted_faults}" @ONLY CONTENT [[
#include "doubles/emulator/planted_faults.h"

#include "doubles/emulator/cuda_language.h"

#define UNUSED_KERNEL(name, threads, Arguments) template <typename> void name(const Arguments& a)

namespace tandem::detail::cuda {
@planted_code@
}

std::vector<tandem::test::emulator::PlantedFault> tandem::test::emulator::planted_faults() {
  return {@planted_list@};
}
]])
