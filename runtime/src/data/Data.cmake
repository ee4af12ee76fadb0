# The loader and its sources.
find_package(ZLIB REQUIRED)
target_link_libraries(tandem_plain PRIVATE ZLIB::ZLIB)

# Finding and recognising files, once for a data set.
tandem_sources(
  tandem_cold chat/chat_files.cpp file_stamps.cpp remote/s3_account.cpp remote/s3_signature.cpp
  storage/address.cpp storage/role.cpp storage/selection.cpp storage/series.cpp storage/storage.cpp
  tar/indexing.cpp tokens/numpy_header.cpp tokens/other_formats.cpp tokens/shard_total.cpp
  tokens/token_files.cpp tokens/token_names.cpp)
# Ordering and reading samples.
tandem_sources(
  tandem_plain chat/chat_shards.cpp order.cpp packing.cpp sampler.cpp storage/blob.cpp storage/cache.cpp
  storage/gzip.cpp storage/local.cpp tar/tar_index.cpp tar/tar_reader.cpp tar/tar_sample.cpp
  tar/tar_shards.cpp tokens/token_format.cpp tokens/token_windows.cpp weighted_orders.cpp window_order.cpp)
tandem_sources(
  tandem_runtime batch.cpp batch_writer.cpp chat/chat_dataset.cpp data_loader.cpp fields.cpp mixture.cpp
  packed_writer.cpp prefetcher.cpp sample.cpp slot.cpp split_writer.cpp subset.cpp tar/tar_dataset.cpp
  tokens/token_dataset.cpp)

if(TANDEM_REMOTE)
  find_package(CURL 7.75 QUIET)
  find_package(pugixml CONFIG QUIET)
endif()
if(TANDEM_REMOTE AND CURL_FOUND AND TARGET pugixml::pugixml)
  tandem_sources(tandem_cold remote/curl_remote.cpp remote/http_client.cpp)
  target_link_libraries(tandem_cold PRIVATE CURL::libcurl pugixml::pugixml)
  target_link_libraries(tandem_plain PRIVATE CURL::libcurl pugixml::pugixml)
  set(TANDEM_HAS_REMOTE ON PARENT_SCOPE)
else()
  message(STATUS "Tandem: URLs cannot be read; that needs TANDEM_REMOTE, libcurl 7.75 and pugixml")
  tandem_sources(tandem_cold remote/absent.cpp)
  set(TANDEM_HAS_REMOTE OFF PARENT_SCOPE)
endif()
