// Any thread that polls MPI may fill another thread's receive buffer. Open MPI orders that before
// the request's completion, but with atomics that ThreadSanitizer does not see. These wrappers, on
// MPI's profiling interface, put the calls that make progress into an order that it does see.
#include <mpi.h>

#include <mutex>
#include <thread>

namespace {

std::mutex turn;

template <typename... Arguments>
int in_turn(int (*call)(Arguments...), Arguments... arguments) {
  const std::scoped_lock lock(turn);
  return call(arguments...);
}

// Other threads get their turns meanwhile.
int wait_for(int status, MPI_Request* request) {
  for (int done = 0; status == MPI_SUCCESS && done == 0; std::this_thread::yield())
    status = MPI_Test(request, &done, MPI_STATUS_IGNORE);
  return status;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
int MPI_Test(MPI_Request* request, int* done, MPI_Status* status) {
  return in_turn(PMPI_Test, request, done, status);
}

int MPI_Testall(int count, MPI_Request* requests, int* done, MPI_Status* statuses) {
  return in_turn(PMPI_Testall, count, requests, done, statuses);
}

int MPI_Iprobe(int rank, int tag, MPI_Comm comm, int* found, MPI_Status* status) {
  return in_turn(PMPI_Iprobe, rank, tag, comm, found, status);
}

int MPI_Isend(const void* data, int count, MPI_Datatype type, int rank, int tag, MPI_Comm comm,
              MPI_Request* request) {
  return in_turn(PMPI_Isend, data, count, type, rank, tag, comm, request);
}

int MPI_Issend(const void* data, int count, MPI_Datatype type, int rank, int tag, MPI_Comm comm,
               MPI_Request* request) {
  return in_turn(PMPI_Issend, data, count, type, rank, tag, comm, request);
}

int MPI_Irecv(void* data, int count, MPI_Datatype type, int rank, int tag, MPI_Comm comm,
              MPI_Request* request) {
  return in_turn(PMPI_Irecv, data, count, type, rank, tag, comm, request);
}

int MPI_Iallreduce(const void* from, void* to, int count, MPI_Datatype type, MPI_Op op,
                   MPI_Comm comm, MPI_Request* request) {
  return in_turn(PMPI_Iallreduce, from, to, count, type, op, comm, request);
}

int MPI_Ibcast(void* data, int count, MPI_Datatype type, int root, MPI_Comm comm,
               MPI_Request* request) {
  return in_turn(PMPI_Ibcast, data, count, type, root, comm, request);
}

int MPI_Ibarrier(MPI_Comm comm, MPI_Request* request) {
  return in_turn(PMPI_Ibarrier, comm, request);
}

int MPI_Igather(const void* from, int count, MPI_Datatype type, void* to, int count_each,
                MPI_Datatype type_each, int root, MPI_Comm comm, MPI_Request* request) {
  return in_turn(PMPI_Igather, from, count, type, to, count_each, type_each, root, comm, request);
}

int MPI_Igatherv(const void* from, int count, MPI_Datatype type, void* to, const int* counts,
                 const int* starts, MPI_Datatype type_each, int root, MPI_Comm comm,
                 MPI_Request* request) {
  return in_turn(PMPI_Igatherv, from, count, type, to, counts, starts, type_each, root, comm,
                 request);
}

int MPI_Iallgather(const void* from, int count, MPI_Datatype type, void* to, int count_each,
                   MPI_Datatype type_each, MPI_Comm comm, MPI_Request* request) {
  return in_turn(PMPI_Iallgather, from, count, type, to, count_each, type_each, comm, request);
}

int MPI_Iallgatherv(const void* from, int count, MPI_Datatype type, void* to, const int* counts,
                    const int* starts, MPI_Datatype type_each, MPI_Comm comm,
                    MPI_Request* request) {
  return in_turn(PMPI_Iallgatherv, from, count, type, to, counts, starts, type_each, comm, request);
}

int MPI_Barrier(MPI_Comm comm) {
  MPI_Request request = MPI_REQUEST_NULL;
  return wait_for(MPI_Ibarrier(comm, &request), &request);
}

int MPI_Allreduce(const void* from, void* to, int count, MPI_Datatype type, MPI_Op op,
                  MPI_Comm comm) {
  MPI_Request request = MPI_REQUEST_NULL;
  return wait_for(MPI_Iallreduce(from, to, count, type, op, comm, &request), &request);
}

int MPI_Bcast(void* data, int count, MPI_Datatype type, int root, MPI_Comm comm) {
  MPI_Request request = MPI_REQUEST_NULL;
  return wait_for(MPI_Ibcast(data, count, type, root, comm, &request), &request);
}

int MPI_Allgather(const void* from, int count, MPI_Datatype type, void* to, int count_each,
                  MPI_Datatype type_each, MPI_Comm comm) {
  MPI_Request request = MPI_REQUEST_NULL;
  return wait_for(MPI_Iallgather(from, count, type, to, count_each, type_each, comm, &request),
                  &request);
}

int MPI_Request_free(MPI_Request* request) { return in_turn(PMPI_Request_free, request); }

// These block, but are called only when no other thread has a message to wait for.
int MPI_Comm_dup(MPI_Comm comm, MPI_Comm* copy) { return in_turn(PMPI_Comm_dup, comm, copy); }

int MPI_Comm_split(MPI_Comm comm, int color, int key, MPI_Comm* part) {
  return in_turn(PMPI_Comm_split, comm, color, key, part);
}

int MPI_Comm_split_type(MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm* part) {
  return in_turn(PMPI_Comm_split_type, comm, type, key, info, part);
}

int MPI_Comm_free(MPI_Comm* comm) { return in_turn(PMPI_Comm_free, comm); }
// NOLINTEND(readability-identifier-naming)
