// A stable counting sort of the router's choices, in three launches and without atomics. In the
// first and the last a thread takes a group, and walks through all of its block's choices.

__device__ inline int group_of(const SortArguments& a, Index choice) {
  const int expert = read<int>(a.experts, choice) - a.first;
  return expert >= 0 && expert < a.groups * a.span ? expert / a.span : -1;
}

__device__ inline Index first_choice() { return Index{blockIdx.x} * kUsualThreads; }

/// Finds the group of each of the block's choices, or -1 if it gets no row.
__device__ inline void find_groups(const SortArguments& a, int (&groups)[kUsualThreads]) {
  const Index choice = first_choice() + threadIdx.x;
  int group = choice < a.count ? group_of(a, choice) : -1;
  if (group >= 0 && a.span > 1) {
    for (Index earlier = choice - (static_cast<int>(choice) % a.top_k); earlier < choice; ++earlier)
      if (group_of(a, earlier) == group) group = -1;
  }
  groups[threadIdx.x] = group;
  __syncthreads();  // all groups are known
}

TANDEM_KERNEL(count_choices, kUsualThreads, SortArguments) {
  __shared__ int groups[kUsualThreads];
  find_groups(a, groups);
  for (int group = static_cast<int>(threadIdx.x); group < a.groups; group += kUsualThreads) {
    int count = 0;
#pragma unroll 16
    for (const int each : groups) count += each == group ? 1 : 0;
    write(a.parts, (Index{group} * a.blocks) + blockIdx.x, count);
  }
}

// A block takes a group, and a thread a stretch of its parts.
TANDEM_KERNEL(scan_choices, kUsualThreads, SortArguments) {
  __shared__ int of_threads[kUsualThreads];
  const Index of_group = Index{blockIdx.x} * a.blocks;
  const Index stretch = (a.blocks + blockDim.x - 1) / blockDim.x;
  const Index begin = threadIdx.x * stretch;
  const Index end = begin + stretch < a.blocks ? begin + stretch : a.blocks;
  int sum = 0;
  for (Index i = begin; i < end; ++i) sum += read<int>(a.parts, of_group + i);
  of_threads[threadIdx.x] = sum;
  __syncthreads();  // all stretches are summed
  sum = 0;
  for (unsigned thread = 0; thread < threadIdx.x; ++thread) sum += of_threads[thread];
  for (Index i = begin; i < end; ++i) {
    const int count = read<int>(a.parts, of_group + i);
    write(a.parts, of_group + i, sum);
    sum += count;
  }
  if (threadIdx.x == blockDim.x - 1) write(a.totals, blockIdx.x, sum);
}

TANDEM_KERNEL(place_choices, kUsualThreads, SortArguments) {
  __shared__ int groups[kUsualThreads];
  find_groups(a, groups);
  if (first_choice() + threadIdx.x < a.count && groups[threadIdx.x] < 0)
    write(a.rows, first_choice() + threadIdx.x, -1);
  for (int group = static_cast<int>(threadIdx.x); group < a.groups; group += kUsualThreads) {
    int row = 0;
    for (int earlier = 0; earlier < group; ++earlier) row += read<int>(a.totals, earlier);
    if (blockIdx.x == 0) write(a.ends, group, row + read<int>(a.totals, group));
    row += read<int>(a.parts, (Index{group} * a.blocks) + blockIdx.x);
#pragma unroll 4
    for (int i = 0; i < kUsualThreads; ++i) {
      if (groups[i] != group) continue;
      write(a.rows, first_choice() + i, row);
      write(a.choices, row++, static_cast<int>(first_choice() + i));
    }
  }
}
