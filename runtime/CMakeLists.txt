# The part that needs no libtorch.
add_library(
  tandem_plain STATIC
  src/chat/chat_files.cpp
  src/chat/chat_shards.cpp
  src/checkpoint/checksum.cpp
  src/checkpoint/finder.cpp
  src/checkpoint/folder.cpp
  src/checkpoint/folder_lock.cpp
  src/checkpoint/health.cpp
  src/checkpoint/json.cpp
  src/checkpoint/manifest.cpp
  src/checkpoint/retention.cpp
  src/checkpoint/safetensors.cpp
  src/checkpoint/staging.cpp
  src/checkpoint/stored.cpp
  src/checkpoint/weight_files.cpp
  src/checkpoint/writer.cpp
  src/engine/loss_history.cpp
  src/engine/recorder.cpp
  src/engine/step_record.cpp
  src/file.cpp
  src/metrics/trace.cpp
  src/output_file.cpp
  src/schedule/call_order.cpp
  src/schedule/layout.cpp
  src/schedule/memory_profile.cpp
  src/schedule/schedule.cpp)
tandem_own_target(tandem_plain)
find_path(TANDEM_XXHASH_INCLUDE xxhash.h REQUIRED)
target_include_directories(tandem_plain PRIVATE include src "${TANDEM_XXHASH_INCLUDE}")
target_link_libraries(tandem_plain PRIVATE tandem_collectives_internal $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

add_library(
  tandem_runtime STATIC
  src/chat/chat_dataset.cpp
  src/checkpoint/checkpoints.cpp
  src/checkpoint/engine_record.cpp
  src/checkpoint/entries.cpp
  src/checkpoint/export.cpp
  src/checkpoint/import.cpp
  src/checkpoint/loader_entry.cpp
  src/checkpoint/optimizer_entry.cpp
  src/checkpoint/restore.cpp
  src/checkpoint/snapshot.cpp
  src/checkpoint/tensors.cpp
  src/device/collectives.cpp
  src/device/memory_meter.cpp
  src/device/metrics.cpp
  src/engine/binding.cpp
  src/engine/budget.cpp
  src/engine/call.cpp
  src/engine/clipping_check.cpp
  src/engine/deterministic_mode.cpp
  src/engine/edit.cpp
  src/engine/engine.cpp
  src/engine/engine_misuse.cpp
  src/engine/engine_state.cpp
  src/engine/engine_step.cpp
  src/engine/executor.cpp
  src/engine/former_memory.cpp
  src/engine/gate.cpp
  src/engine/gradients.cpp
  src/engine/graph.cpp
  src/engine/model.cpp
  src/engine/module_tree.cpp
  src/engine/optimizers.cpp
  src/engine/random_state.cpp
  src/engine/replay.cpp
  src/engine/sharing.cpp
  src/engine/slice.cpp
  src/engine/step_totals.cpp
  src/engine/tensor_uses.cpp
  src/engine/unit.cpp
  src/engine/verify.cpp
  src/engine/watched_storage.cpp
  src/optim/adamw.cpp
  src/optim/fused.cpp
  src/optim/sgd.cpp)
add_library(tandem::runtime ALIAS tandem_runtime)
tandem_torch_target(tandem_runtime)
target_include_directories(tandem_runtime PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" PRIVATE src)
target_link_libraries(tandem_runtime PUBLIC tandem_collectives PRIVATE tandem_collectives_internal tandem_plain)
if(TANDEM_HAS_CUDA)
  target_sources(tandem_runtime PRIVATE src/device/cuda.cpp)
  target_link_libraries(tandem_runtime PRIVATE tandem::torch_cuda)
else()
  target_sources(tandem_runtime PRIVATE src/device/cpu.cpp)
endif()

include(src/data/Data.cmake)
include(src/kernels/Kernels.cmake)
include(src/nn/Nn.cmake)
include(src/plan/Plan.cmake)
include(src/vision/Vision.cmake)
