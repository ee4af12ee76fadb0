# The loader and its sources.
find_package(ZLIB REQUIRED)
target_link_libraries(tandem_plain PRIVATE ZLIB::ZLIB)
target_sources(
  tandem_plain
  PRIVATE src/data/chat/chat_files.cpp
          src/data/chat/chat_shards.cpp
          src/data/file_stamps.cpp
          src/data/order.cpp
          src/data/remote/s3_account.cpp
          src/data/remote/s3_signature.cpp
          src/data/sampler.cpp
          src/data/storage/address.cpp
          src/data/storage/blob.cpp
          src/data/storage/cache.cpp
          src/data/storage/gzip.cpp
          src/data/storage/local.cpp
          src/data/storage/role.cpp
          src/data/storage/selection.cpp
          src/data/storage/series.cpp
          src/data/storage/storage.cpp
          src/data/tar/indexing.cpp
          src/data/tar/tar_index.cpp
          src/data/tar/tar_reader.cpp
          src/data/tar/tar_sample.cpp
          src/data/tar/tar_shards.cpp
          src/data/tokens/numpy_header.cpp
          src/data/tokens/other_formats.cpp
          src/data/tokens/shard_total.cpp
          src/data/tokens/token_files.cpp
          src/data/tokens/token_format.cpp
          src/data/tokens/token_names.cpp
          src/data/tokens/token_windows.cpp
          src/data/weighted_orders.cpp
          src/data/window_order.cpp)
target_sources(
  tandem_runtime
  PRIVATE src/data/batch.cpp
          src/data/batch_writer.cpp
          src/data/chat/chat_dataset.cpp
          src/data/data_loader.cpp
          src/data/fields.cpp
          src/data/mixture.cpp
          src/data/prefetcher.cpp
          src/data/sample.cpp
          src/data/slot.cpp
          src/data/subset.cpp
          src/data/tar/tar_dataset.cpp
          src/data/tokens/token_dataset.cpp)

if(TANDEM_REMOTE)
  find_package(CURL 7.75 QUIET)
  find_package(pugixml CONFIG QUIET)
endif()
if(TANDEM_REMOTE AND CURL_FOUND AND TARGET pugixml::pugixml)
  target_sources(tandem_plain PRIVATE src/data/remote/curl_remote.cpp src/data/remote/http_client.cpp)
  target_link_libraries(tandem_plain PRIVATE CURL::libcurl pugixml::pugixml)
  set(TANDEM_HAS_REMOTE ON PARENT_SCOPE)
else()
  message(STATUS "Tandem: URLs cannot be read; that needs TANDEM_REMOTE, libcurl 7.75 and pugixml")
  target_sources(tandem_plain PRIVATE src/data/remote/absent.cpp)
  set(TANDEM_HAS_REMOTE OFF PARENT_SCOPE)
endif()
