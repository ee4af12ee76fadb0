# usage: cmake -DROOT=FOLDER [-DCOUNT_LINES=ON] -P CheckLayers.cmake
# Fails if a file includes one from a layer above its own, or a program reaches past the public interface.
cmake_minimum_required(VERSION 3.22)

# The folders of runtime/src, from low to high, each with its public headers.
set(layers
    "io name_patterns"
    "schedule"
    "cost model_costs"
    "device collectives group metrics sequence_split"
    "kernels"
    "optim optim"
    "engine engine expert_weights fp8 freeze sharded step_stats verify detail"
    "muon matrices muon"
    "data batch chat_dataset data_file data_loader dataset held_out last_batch mixture storage_options subset
          tar_dataset tar_sample token_dataset token_options"
    "nn experts lora nn"
    "checkpoint checkpoints weights"
    "trace trace planning"
    "vision transforms vision"
    "models models"
    "train train tandem"
    "plan"
    "report"
    "doctor"
    "tool")
# What the runtime may include of collectives/src.
set(collectives_headers backend.h cuda/handles.h deadline.h failure.h hash.h host_name.h progress.h world_state.h)
# Of C++ under examples/, and again under launch/.
set(most_lines 700)

set(height 0)
foreach(layer IN LISTS layers)
  math(EXPR height "${height} + 1")
  string(REGEX MATCHALL "[a-z_]+" names "${layer}")
  list(POP_FRONT names folder)
  set(height_src/${folder} ${height})
  foreach(name IN LISTS names)
    set(height_include/tandem/${name} ${height})
  endforeach()
endforeach()

# Sets `result` to the layer of a path below runtime/, or to nothing.
function(layer_of path result)
  string(REGEX MATCH "^(src|include/tandem)/[a-z_]+" key "${path}")
  set(${result} "${height_${key}}" PARENT_SCOPE)
endfunction()

function(check_runtime file includes)
  string(REGEX REPLACE "^runtime/" "" path "${file}")
  layer_of("${path}" own)
  if(NOT own)
    message(SEND_ERROR "${file} is in no layer; add it to the list in cmake/CheckLayers.cmake")
    return()
  endif()
  foreach(name IN LISTS includes)
    layer_of("src/${name}" private)
    layer_of("include/${name}" public)
    if(private GREATER own OR public GREATER own)
      message(SEND_ERROR "${file} includes ${name}, which is in a layer above its own")
    elseif(EXISTS "${ROOT}/collectives/src/${name}" AND NOT name IN_LIST collectives_headers)
      message(SEND_ERROR "${file} includes ${name}, which is private to collectives")
    endif()
  endforeach()
endfunction()

function(check_collectives file includes)
  foreach(name IN LISTS includes)
    if(name MATCHES "^(ATen|c10|torch)/" OR EXISTS "${ROOT}/runtime/include/${name}" OR EXISTS "${ROOT}/runtime/src/${name}")
      message(SEND_ERROR "${file} includes ${name}, but collectives knows neither libtorch nor the runtime")
    endif()
  endforeach()
endfunction()

function(check_program file includes text)
  foreach(name IN LISTS includes)
    if(name MATCHES "^tandem/detail/|(^|/)src/" OR EXISTS "${ROOT}/runtime/src/${name}" OR EXISTS "${ROOT}/collectives/src/${name}")
      message(SEND_ERROR "${file} includes ${name}, which is not public")
    endif()
  endforeach()
  if(text MATCHES "(tandem::|[^:a-z_]|namespace )detail(::|;| {)|(\\.|->)state\\(\\)")
    message(SEND_ERROR "${file} uses '${CMAKE_MATCH_0}', which is not public")
  endif()
endfunction()

foreach(folder benchmarks collectives examples launch runtime/include runtime/src runtime/tool)
  file(GLOB_RECURSE files RELATIVE "${ROOT}" "${ROOT}/${folder}/*.cpp" "${ROOT}/${folder}/*.h")
  list(FILTER files EXCLUDE REGEX "/CMakeFiles/|/_deps/") # of an example that was built in place
  set(lines 0)
  foreach(file IN LISTS files)
    file(READ "${ROOT}/${file}" text)
    string(REGEX MATCHALL "#include [\"<][^\">]+" includes "${text}")
    list(TRANSFORM includes REPLACE "^#include ." "")
    if(folder MATCHES "^runtime/(include|src)")
      check_runtime("${file}" "${includes}")
    elseif(folder STREQUAL collectives)
      check_collectives("${file}" "${includes}")
    else()
      check_program("${file}" "${includes}" "${text}")
      string(REGEX MATCHALL "\n" ends "${text}")
      list(LENGTH ends count)
      math(EXPR lines "${lines} + ${count}")
    endif()
  endforeach()
  if(COUNT_LINES AND folder MATCHES "examples|launch" AND lines GREATER most_lines)
    message(SEND_ERROR "${folder}/ has ${lines} lines of C++, over the limit of ${most_lines}; move some into the library")
  endif()
endforeach()
